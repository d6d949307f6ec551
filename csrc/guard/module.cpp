#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "beacon.h"
#include "link.h"
#include "probe.h"
#include "watchdog.h"

namespace py = pybind11;

namespace guard {

PYBIND11_MODULE(_native, m) {
  py::class_<Activity, std::shared_ptr<Activity>>(m, "Activity")
      .def(py::init<>())
      .def("record", &Activity::Record)
      .def("add_waiting", [](Activity& self, int change) { self.waiting += change; })
      .def("stack_is_wanted", &Activity::StackIsWanted)
      .def("show_stack", &Activity::ShowStack);

  py::class_<Beacon>(m, "Beacon")
      .def(py::init<int, std::string, std::shared_ptr<Activity>>())
      .def("stop", &Beacon::Stop)
      .def("farewells", &Beacon::Farewells)
      .def("enter", [](Beacon& self, int64_t number) { self.entered = number; })
      .def_property("verdict", &Beacon::Verdict, &Beacon::SetVerdict);

  py::class_<Status>(m, "Status")
      .def_property_readonly("gone",
                             [](Status& self) { return self.state == Status::State::kGone; })
      .def_property_readonly("silent",
                             [](Status& self) { return self.state == Status::State::kSilent; })
      .def_readonly("entered", &Status::entered)
      .def_readonly("waiting", &Status::waiting)
      .def_readonly("history", &Status::history)
      .def_readonly("stack", &Status::stack)
      .def_readonly("verdict", &Status::verdict);

  auto probe = [](const std::vector<Address>& beacons, const std::string& token,
                  const std::string& verdict, double seconds, const std::string& farewell) {
    // No guard object: at exit, taking the GIL back unwinds a daemon thread, which a destructor
    // would turn into an abort.
    PyThreadState* thread = PyEval_SaveThread();
    std::vector<Status> statuses = Probe(beacons, token, verdict, farewell, seconds);
    PyEval_RestoreThread(thread);
    return statuses;
  };
  m.def("probe", probe, py::arg("beacons"), py::arg("token"), py::arg("verdict"),
        py::arg("seconds"), py::arg("farewell") = "");

  auto advance = [](Link& self, bool expected, double seconds) {
    PyThreadState* thread = PyEval_SaveThread();
    Link::Progress progress = self.Advance(expected, seconds);
    PyEval_RestoreThread(thread);
    if (progress == Link::Progress::kBroken) {
      PyErr_SetString(PyExc_ConnectionError, self.failure().c_str());
      throw py::error_already_set();
    }
    return progress == Link::Progress::kDone;
  };
  py::class_<Link>(m, "Link")
      .def(py::init<int>())
      .def("post", &Link::Post)
      .def("advance", advance)
      .def("take", [](Link& self) { return py::bytes(self.Take()); })
      .def("release", &Link::Release);

  py::class_<Watchdog>(m, "Watchdog")
      .def(py::init<std::vector<Address>, std::vector<int>, int, std::string,
                    std::shared_ptr<Activity>>())
      .def("feed", &Watchdog::Feed)
      .def("stop", &Watchdog::Stop);
}

}  // namespace guard
