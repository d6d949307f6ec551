// The Python side of the bridge: the calls into the runtime, and the worker's view of the queue.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "capacity.h"
#include "runtime.h"

namespace py = pybind11;

namespace multicpu {
namespace {

template <class Body>
auto WithRuntime(Body body) {
  py::gil_scoped_acquire gil;
  try {
    return body(py::module_::import("torch_xla_ext.multicpu.runtime"));
  } catch (const py::error_already_set& error) {
    // PJRT can only report an error. Raise Ctrl-C again once Python is back in control.
    if (error.matches(PyExc_KeyboardInterrupt)) {
      PyErr_SetInterrupt();
      throw std::runtime_error("interrupted");
    }
    throw std::runtime_error(py::str(error.value()));
  }
}

// Exposes an upload through the buffer protocol, and keeps it alive while XLA uses it.
struct HostMemory {
  std::shared_ptr<const void> memory;
  size_t bytes;
};

std::vector<std::vector<uint64_t>> Ids(const Job::Buffers& buffers) {
  std::vector<std::vector<uint64_t>> ids;
  for (const auto& on_device : buffers) {
    auto& row = ids.emplace_back();
    for (const auto& buffer : on_device) row.push_back(buffer->id);
  }
  return ids;
}

}  // namespace

Topology Connect() {
  return WithRuntime([](py::module_ runtime) {
    py::object found = runtime.attr("connect")();
    return Topology{found.attr("process").cast<int>(),
                    found.attr("devices").cast<decltype(Topology::devices)>(),
                    found.attr("type_bytes").cast<decltype(Topology::type_bytes)>()};
  });
}

std::shared_ptr<Program> Compile(std::string_view format, std::string_view code,
                                 std::string_view options) {
  return WithRuntime([&](py::module_ runtime) {
    py::object made = runtime.attr("compile_program")(format, py::bytes(code), py::bytes(options));
    auto program = std::make_shared<Program>();
    program->id = made.attr("id").cast<uint64_t>();
    program->optimized_module = made.attr("optimized_module").cast<std::string>();
    program->temporary_bytes = made.attr("temporary_bytes").cast<int64_t>();
    program->donated = made.attr("donated").cast<std::vector<size_t>>();
    for (py::handle output : made.attr("outputs")) {
      auto [type, dims, bytes] = output.cast<std::tuple<int, std::vector<int64_t>, size_t>>();
      program->outputs.push_back({type, std::move(dims), bytes});
    }
    return program;
  });
}

PYBIND11_MODULE(_bridge, m) {
  py::class_<HostMemory>(m, "HostMemory", py::buffer_protocol()).def_buffer([](HostMemory& self) {
    return py::buffer_info(static_cast<const uint8_t*>(self.memory.get()), self.bytes);
  });

  py::class_<Job, std::shared_ptr<Job>>(m, "Job")
      .def_property_readonly("program", [](Job& self) { return self.program->id; })
      .def_readonly("devices", &Job::devices)
      .def_readonly("refusal", &Job::refusal)
      .def_property_readonly("arguments", [](Job& self) { return Ids(self.arguments); })
      .def_property_readonly("outputs", [](Job& self) { return Ids(self.outputs); })
      .def("upload",
           [](Job& self, size_t row, size_t position) {
             const Buffer& buffer = *self.arguments.at(row).at(position);
             return py::make_tuple(HostMemory{buffer.host_memory, buffer.shape.bytes},
                                   buffer.shape.type, buffer.shape.dims);
           })
      .def("set_addresses",
           [](Job& self, size_t row, const std::vector<uintptr_t>& addresses) {
             for (size_t i = 0; i < addresses.size(); ++i) {
               self.outputs.at(row).at(i)->SetData(reinterpret_cast<const void*>(addresses[i]));
             }
           })
      .def("finish", Queue::Finish, py::call_guard<py::gil_scoped_release>());

  py::class_<Errands>(m, "Errands")
      .def_readonly("job", &Errands::job)
      .def_readonly("released_buffers", &Errands::released_buffers)
      .def_readonly("released_programs", &Errands::released_programs);

  m.def(
      "next_errands",
      [](int device, Job* done, Failure failure) {
        if (done) Queue::Finish(*done, std::move(failure));
        return Queue::Of(device).Next();
      },
      py::arg("device"), py::arg("done") = py::none(), py::arg("failure") = py::none(),
      py::call_guard<py::gil_scoped_release>());
  m.def("set_memory_limit", SetMemoryLimit);
  m.def("open", Queue::Open);
  m.def("close", Queue::CloseAll);
}

}  // namespace multicpu
