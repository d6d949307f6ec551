// Hands HLO to a PJRT plugin's compiler as it is. jaxlib takes only StableHLO, which has no place
// for a collective's pinned layout.

#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "pjrt_c_api.h"

namespace py = pybind11;

namespace libtpu {

template <typename Args>
Args Make() {
  Args args{};
  args.struct_size = sizeof(Args);
  return args;
}

class Compiler {
 public:
  // The plugin must be loaded and initialized already.
  Compiler(const std::string& library, const std::string& topology,
           const std::map<std::string, std::string>& settings) {
    void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD);
    void* entry = handle ? dlsym(handle, "GetPjrtApi") : nullptr;
    if (!entry) throw std::runtime_error(library + " is not a loaded PJRT plugin");
    api_ = reinterpret_cast<const PJRT_Api* (*)()>(entry)();

    std::vector<PJRT_NamedValue> values;
    for (const auto& [name, text] : settings) {
      auto& value = values.emplace_back(Make<PJRT_NamedValue>());
      value.name = name.data();
      value.name_size = name.size();
      value.type = PJRT_NamedValue_kString;
      value.string_value = text.data();
      value.value_size = text.size();
    }
    auto args = Make<PJRT_TopologyDescription_Create_Args>();
    args.topology_name = topology.data();
    args.topology_name_size = topology.size();
    args.create_options = values.data();
    args.num_options = values.size();
    Check(api_->PJRT_TopologyDescription_Create(&args));
    topology_ = args.topology;  // Kept for the life of the process, like the plugin.
  }

  // The optimized HloModuleProtoWithConfig, and the bytes of temporary memory that it needs.
  py::tuple Compile(std::string module, const std::string& options) const {
    auto program = Make<PJRT_Program>();
    program.code = module.data();
    program.code_size = module.size();
    program.format = "hlo";
    program.format_size = 3;
    auto args = Make<PJRT_Compile_Args>();
    args.topology = topology_;
    args.program = &program;
    args.compile_options = options.data();
    args.compile_options_size = options.size();
    {
      py::gil_scoped_release release;
      Check(api_->PJRT_Compile(&args));
    }
    auto destroy = [this](PJRT_Executable* executable) {
      auto args = Make<PJRT_Executable_Destroy_Args>();
      args.executable = executable;
      api_->PJRT_Executable_Destroy(&args);
    };
    std::unique_ptr<PJRT_Executable, decltype(destroy)> executable(args.executable, destroy);

    auto stats = Make<PJRT_Executable_GetCompiledMemoryStats_Args>();
    stats.executable = executable.get();
    Check(api_->PJRT_Executable_GetCompiledMemoryStats(&stats));
    return py::make_tuple(py::bytes(Optimized(executable.get())), stats.temp_size_in_bytes);
  }

 private:
  std::string Optimized(PJRT_Executable* executable) const {
    auto program = Make<PJRT_Program>();
    auto args = Make<PJRT_Executable_OptimizedProgram_Args>();
    args.executable = executable;
    args.program = &program;
    Check(api_->PJRT_Executable_OptimizedProgram(&args));  // With no buffer, it gives the size.
    std::string code(program.code_size, '\0');
    program.code = code.data();
    Check(api_->PJRT_Executable_OptimizedProgram(&args));
    return code;
  }

  void Check(PJRT_Error* error) const {
    if (!error) return;
    auto message = Make<PJRT_Error_Message_Args>();
    message.error = error;
    api_->PJRT_Error_Message(&message);
    std::string text(message.message, message.message_size);
    auto destroy = Make<PJRT_Error_Destroy_Args>();
    destroy.error = error;
    api_->PJRT_Error_Destroy(&destroy);
    throw std::runtime_error(text);
  }

  const PJRT_Api* api_;
  PJRT_TopologyDescription* topology_;
};

PYBIND11_MODULE(_libtpu, m) {
  py::class_<Compiler>(m, "Compiler")
      .def(py::init<std::string, std::string, std::map<std::string, std::string>>())
      .def("compile", &Compiler::Compile);
}

}  // namespace libtpu
