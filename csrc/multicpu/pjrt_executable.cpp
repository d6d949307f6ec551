// The PJRT calls that compile and run programs.
#include <algorithm>
#include <cstring>

#include "pjrt_types.h"
#include "runtime.h"

namespace multicpu {
namespace {

PJRT_Device* DeviceOf(const PJRT_LoadedExecutable_Execute_Args& call, size_t row) {
  return call.execute_device ? call.execute_device : call.executable->client->local_devices.at(row);
}

void RequireRoomFor(const PJRT_LoadedExecutable_Execute_Args& call) {
  const Program& program = *call.executable->program;
  for (size_t row = 0; row < call.num_devices; ++row) {
    int64_t bytes = program.temporary_bytes;
    for (const Shape& shape : program.outputs) bytes += shape.bytes;
    for (size_t i : program.donated) bytes -= call.argument_lists[row][i]->buffer->shape.bytes;
    RequireRoom(DeviceOf(call, row)->local_index, bytes, "The program");
  }
}

// Queues the job and hands out buffers that fill in later. A failure while it runs travels in them,
// since torch_xla ignores one in the completion event.
void Execute(PJRT_LoadedExecutable_Execute_Args& call) {
  RequireRoomFor(call);
  auto job = std::make_shared<Job>();
  job->program = call.executable->program;
  job->done = std::make_shared<Event>();
  for (size_t row = 0; row < call.num_devices; ++row) {
    PJRT_Device* device = DeviceOf(call, row);
    job->devices.push_back(device->local_index);

    auto& arguments = job->arguments.emplace_back();
    for (size_t i = 0; i < call.num_args; ++i) {
      arguments.push_back(call.argument_lists[row][i]->buffer);
      if (arguments.back()->IsDonated()) job->refusal = kDonatedMessage;
    }
    for (size_t position : job->program->donated) arguments.at(position)->Donate();

    auto& outputs = job->outputs.emplace_back();
    for (const Shape& shape : job->program->outputs) {
      outputs.push_back(std::make_shared<Buffer>(shape, device->local_index, job->done));
      call.output_lists[row][outputs.size() - 1] = new PJRT_Buffer{outputs.back(), device};
    }
    if (call.device_complete_events) call.device_complete_events[row] = new PJRT_Event{job->done};
  }
  Queue::Of(DeviceOf(call, 0)->local_index).Push(std::move(job));
}

}  // namespace

void AddExecutableCalls(PJRT_Api& api) {
  PJRT_CALL(PJRT_Client_Compile, {
    auto program = Compile({a->program->format, a->program->format_size},
                           {a->program->code, a->program->code_size},
                           {a->compile_options, a->compile_options_size});
    a->executable = new PJRT_LoadedExecutable{std::move(program), a->client};
  });
  PJRT_CALL(PJRT_LoadedExecutable_Execute, { Execute(*a); });
  PJRT_CALL(PJRT_LoadedExecutable_Destroy, { delete a->executable; });
  PJRT_CALL(PJRT_LoadedExecutable_GetExecutable,
            { a->executable = new PJRT_Executable{a->loaded_executable->program}; });
  PJRT_CALL(PJRT_LoadedExecutable_AddressableDevices, {
    a->addressable_devices = a->executable->client->local_devices.data();
    a->num_addressable_devices = a->executable->client->local_devices.size();
  });
  PJRT_CALL(PJRT_Executable_Destroy, { delete a->executable; });
  PJRT_CALL(PJRT_Executable_NumOutputs,
            { a->num_outputs = a->executable->program->outputs.size(); });
  // The caller asks for the size first, with no buffer.
  PJRT_CALL(PJRT_Executable_OptimizedProgram, {
    const std::string& module = a->executable->program->optimized_module;
    SetText("hlo_with_config", a->program->format, a->program->format_size);
    a->program->code_size = module.size();
    if (a->program->code) std::memcpy(a->program->code, module.data(), module.size());
  });
  // Reached only if torch_xla saw the cache's folder before the device took it over. It fails if it
  // cannot write an entry, yet never loads one. So an entry holds its version and nothing else.
  PJRT_CALL(PJRT_Executable_Serialize, {
    SetText("MULTICPU executable, version 1\n", a->serialized_bytes, a->serialized_bytes_size);
    a->serialized_executable = nullptr;
    a->serialized_executable_deleter = [](PJRT_SerializedExecutable*) {};
  });
}

}  // namespace multicpu
