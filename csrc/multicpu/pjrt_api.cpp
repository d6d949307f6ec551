// The plugin's entry point, with the calls for errors and events.
#include <cstring>
#include <utility>

#include "pjrt_types.h"

namespace multicpu {
namespace {

constexpr size_t kFirstSlot = offsetof(PJRT_Api, PJRT_Error_Destroy);
constexpr size_t kSlots = (sizeof(PJRT_Api) - kFirstSlot) / sizeof(void*);

template <size_t Slot>
PJRT_Error* Unimplemented(void*) {
  return new PJRT_Error{"MULTICPU does not implement entry " + std::to_string(Slot) +
                            " of the PJRT_Api table in pjrt_c_api.h",
                        PJRT_Error_Code_UNIMPLEMENTED};
}

template <size_t... Slots>
void FillWithUnimplemented(PJRT_Api& api, std::index_sequence<Slots...>) {
  PJRT_Error* (*const table[])(void*) = {&Unimplemented<Slots>...};
  std::memcpy(reinterpret_cast<char*>(&api) + kFirstSlot, table, sizeof(table));
}

void AddErrorAndEventCalls(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* a) { delete a->error; };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* a) {
    SetText(a->error->message, a->message, a->message_size);
  };
  PJRT_CALL(PJRT_Error_GetCode, { a->code = a->error->code; });

  PJRT_CALL(PJRT_Event_Destroy, { delete a->event; });
  PJRT_CALL(PJRT_Event_IsReady, { a->is_ready = a->event->event->IsReady(); });
  api.PJRT_Event_Error = [](PJRT_Event_Error_Args* a) { return ToError(a->event->event->Await()); };
  api.PJRT_Event_Await = [](PJRT_Event_Await_Args* a) { return ToError(a->event->event->Await()); };
  PJRT_CALL(PJRT_Event_OnReady, {
    // The callback may destroy `a->event`.
    std::shared_ptr<Event> event = a->event->event;
    event->OnReady([callback = a->callback, user_arg = a->user_arg](const Failure& failure) {
      callback(ToError(failure), user_arg);
    });
  });
}

PJRT_Api MakeApi() {
  PJRT_Api api{};
  FillWithUnimplemented(api, std::make_index_sequence<kSlots>());
  api.struct_size = PJRT_Api_STRUCT_SIZE;
  api.extension_start = ProfilerExtension();
  api.pjrt_api_version = {PJRT_Api_Version_STRUCT_SIZE, nullptr, PJRT_API_MAJOR, PJRT_API_MINOR};
  PJRT_CALL(PJRT_Plugin_Initialize, {});
  PJRT_CALL(PJRT_Plugin_Attributes, { a->num_attributes = 0; });
  AddErrorAndEventCalls(api);
  AddClientCalls(api);
  AddBufferCalls(api);
  AddExecutableCalls(api);
  return api;
}

}  // namespace
}  // namespace multicpu

extern "C" __attribute__((visibility("default"))) const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = multicpu::MakeApi();
  return &api;
}
