#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "event.h"

namespace multicpu {

struct Shape {
  int type;  // A PJRT_Buffer_Type.
  std::vector<int64_t> dims;
  size_t bytes;
};

struct MemoryUse {
  int64_t bytes = 0;
  int64_t peak_bytes = 0;
};

// Counts bytes for each device, from any thread. Never free one: torch_xla drops buffers from
// static destructors.
class Ledger {
 public:
  MemoryUse Add(int device, int64_t bytes);

 private:
  std::mutex mutex_;
  std::map<int, MemoryUse> uses_;
};

MemoryUse MemoryUseOf(int device);

// A dense row-major array on one local device. Any thread may use it, and none needs the GIL.
//
// The bytes of an upload belong to `host_memory`. The bytes of a result belong to an array that the
// worker keeps under `id` until this object is gone.
class Buffer {
 public:
  // A result that is ready when `ready` is.
  Buffer(Shape shape, int device, std::shared_ptr<Event> ready);
  // An upload.
  Buffer(Shape shape, int device, std::shared_ptr<const void> host_memory);
  ~Buffer();

  // Called by the worker before it completes `ready`.
  void SetData(const void* data) { data_ = data; }
  // Counts the bytes as in use. A result takes no memory before its program starts.
  void Allocate();
  // After this the bytes may be overwritten, so reads fail.
  void Donate();
  bool IsDonated();
  // Waits until the buffer is ready.
  Failure Read(void* destination);

  const uint64_t id;
  const Shape shape;
  const int device;
  const std::shared_ptr<Event> ready;
  const std::shared_ptr<const void> host_memory;

 private:
  std::mutex mutex_;
  const void* data_ = nullptr;
  bool allocated_ = false;
  bool donated_ = false;
};

inline constexpr char kDonatedMessage[] = "Buffer has been deleted or donated.";

// Memory aligned as XLA needs in order to use it without a copy.
inline constexpr size_t kAlignment = 64;
std::shared_ptr<void> AllocateAligned(size_t bytes);

}  // namespace multicpu
