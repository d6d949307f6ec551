#pragma once

// The plugin's definitions of the types that the PJRT C API leaves opaque.
#include <deque>
#include <exception>
#include <string>
#include <string_view>

#include "capacity.h"
#include "pjrt_c_api.h"
#include "queue.h"

struct PJRT_Error {
  std::string message;
  PJRT_Error_Code code;
};

struct PJRT_Event {
  std::shared_ptr<multicpu::Event> event;
};

struct PJRT_DeviceDescription {
  int id;
  int process;
  std::string name;
};

struct PJRT_Memory {
  PJRT_Device* device;
};

struct PJRT_Device {
  PJRT_DeviceDescription description;
  int local_index = -1;           // -1 on another process.
  PJRT_Memory* memory = nullptr;  // Null on another process.
};

struct PJRT_Client {
  int process;
  std::vector<size_t> type_bytes;
  std::deque<PJRT_Device> owned_devices;
  std::deque<PJRT_Memory> owned_memories;
  std::vector<PJRT_Device*> devices;
  std::vector<PJRT_Device*> local_devices;
  std::vector<PJRT_Memory*> memories;
};

struct PJRT_Buffer {
  PJRT_Buffer(std::shared_ptr<multicpu::Buffer> held, PJRT_Device* device)
      : buffer(std::move(held)), device(device) {
    multicpu::Claim(buffer->device, buffer->shape.bytes);
  }
  PJRT_Buffer(const PJRT_Buffer&) = delete;
  ~PJRT_Buffer() { multicpu::Claim(buffer->device, -static_cast<int64_t>(buffer->shape.bytes)); }

  std::shared_ptr<multicpu::Buffer> buffer;
  PJRT_Device* device;
};

struct PJRT_Executable {
  std::shared_ptr<multicpu::Program> program;
};

struct PJRT_LoadedExecutable {
  std::shared_ptr<multicpu::Program> program;
  PJRT_Client* client;
};

namespace multicpu {

inline PJRT_Error* ToError(const Failure& failure) {
  return failure ? new PJRT_Error{*failure, PJRT_Error_Code_INTERNAL} : nullptr;
}

inline void SetText(std::string_view text, const char*& data, size_t& size) {
  data = text.data();
  size = text.size();
}

template <class Body>
PJRT_Error* CatchAsError(Body body) {
  try {
    body();
    return nullptr;
  } catch (const OutOfMemory& error) {
    return new PJRT_Error{error.what(), PJRT_Error_Code_RESOURCE_EXHAUSTED};
  } catch (const std::exception& error) {
    return ToError(error.what());
  }
}

// Each fills in one part of the function table.
void AddBufferCalls(PJRT_Api& api);
void AddClientCalls(PJRT_Api& api);
void AddExecutableCalls(PJRT_Api& api);
PJRT_Extension_Base* ProfilerExtension();

}  // namespace multicpu

// Defines the PJRT call `name`. Its body sees the arguments as `a`, and throws to report an error.
#define PJRT_CALL(name, ...) \
  api.name = []([[maybe_unused]] name##_Args* a) { return CatchAsError([&] __VA_ARGS__); }
