#include "runtime.h"

#include <cstring>
#include <utility>

#include "pjrt_c_api.h"
#include "precision.h"

namespace device {
namespace {

void* (*find_symbol)(void*, const char*);
std::string (*name_of)(const lazy::Device*);
const PJRT_Api* (*get_plugin)();
const PJRT_Api* plugin;
thread_local std::string given_name;

void MessageWithCode(PJRT_Error_Message_Args* call) {
  plugin->PJRT_Error_Message(call);
  PJRT_Error_GetCode_Args asked{PJRT_Error_GetCode_Args_STRUCT_SIZE, nullptr, call->error, {}};
  if (plugin->PJRT_Error_GetCode(&asked) || asked.code != PJRT_Error_Code_RESOURCE_EXHAUSTED) {
    return;
  }
  thread_local std::string text;  // The caller copies it at once.
  text = "RESOURCE_EXHAUSTED: " + std::string(call->message, call->message_size);
  call->message = text.data();
  call->message_size = text.size();
}

PJRT_Error* CompileWithPrecision(PJRT_Client_Compile_Args* call) {
  const PJRT_Program* given = call->program;
  if (std::string_view(given->format, given->format_size) != "hlo") {
    return plugin->PJRT_Client_Compile(call);
  }
  std::string module = WithLeastPrecision({given->code, given->code_size});
  PJRT_Program program = *given;
  program.code = module.data();
  program.code_size = module.size();
  call->program = &program;
  PJRT_Error* error = plugin->PJRT_Client_Compile(call);
  call->program = given;
  return error;
}

// A copy of the plugin's table, which may be longer or shorter than that of our header.
const PJRT_Api* GetPlugin() {
  plugin = get_plugin();
  auto* table = static_cast<PJRT_Api*>(::operator new(plugin->struct_size + sizeof(PJRT_Api)));
  std::memcpy(table, plugin, plugin->struct_size);
  table->PJRT_Error_Message = MessageWithCode;
  table->PJRT_Client_Compile = CompileWithPrecision;
  return table;
}

void* FindSymbol(void* library, const char* name) {
  // A process has one runtime, and so one plugin.
  if (get_plugin || std::strcmp(name, "GetPjrtApi") != 0) return find_symbol(library, name);
  get_plugin = reinterpret_cast<decltype(get_plugin)>(find_symbol(library, name));
  return get_plugin ? reinterpret_cast<void*>(GetPlugin) : nullptr;
}

std::string NameOfDevice(const lazy::Device* device) {
  return given_name.empty() ? name_of(device) : given_name;
}

}  // namespace

void InstallRuntime(const Library& xlac) {
  xlac.Redirect("dlsym", FindSymbol, &find_symbol);
  xlac.Redirect("_ZNK5torch4lazy13BackendDevice8toStringB5cxx11Ev", NameOfDevice, &name_of);
}

void RenameDevices(std::string name) { given_name = std::move(name); }

bool IsSpmd(const lazy::Device& device) { return name_of(&device).rfind("SPMD", 0) == 0; }

}  // namespace device
