// A profiler that records nothing. Without one torch_xla warns at start and crashes when a trace
// begins. The xla-cpu-pjrt wheel has no header for this extension, so its layout is spelled out.
#include "pjrt_types.h"

namespace multicpu {
namespace {

// Each call takes its arguments by pointer and returns an error, or null.
using Call = void* (*)(void*);

struct ProfilerApi {
  size_t struct_size;
  void* reserved;
  Call on_errors[3];
  Call lifecycle[4];  // Create, destroy, start and stop.
  Call collect;
};

struct CollectArguments {
  size_t struct_size;
  void* profiler;
  uint8_t* data;
  size_t bytes;
};

struct Extension {
  PJRT_Extension_Base base;
  const ProfilerApi* api;
  int64_t trace_context;
};

void* Succeed(void*) { return nullptr; }

void* CollectNothing(void* arguments) {
  static_cast<CollectArguments*>(arguments)->bytes = 0;
  return nullptr;
}

}  // namespace

PJRT_Extension_Base* ProfilerExtension() {
  static const ProfilerApi api{sizeof(ProfilerApi),
                               nullptr,
                               {Succeed, Succeed, Succeed},
                               {Succeed, Succeed, Succeed, Succeed},
                               CollectNothing};
  static Extension extension{{sizeof(Extension), PJRT_Extension_Type_Profiler, nullptr}, &api, 0};
  return &extension.base;
}

}  // namespace multicpu
