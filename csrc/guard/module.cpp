#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "agreement.h"
#include "beacon.h"
#include "probe.h"
#include "watchdog.h"

namespace py = pybind11;

namespace guard {

PYBIND11_MODULE(_native, m) {
  py::class_<Stream, std::shared_ptr<Stream>>(m, "Stream")
      .def(py::init([](std::string id, std::string label, std::string pickled) {
        return new Stream{std::move(id), std::move(label), std::move(pickled)};
      }));
  py::class_<Kind, std::shared_ptr<Kind>>(m, "Kind").def(
      py::init<std::shared_ptr<Stream>, std::string, std::string, bool>());

  py::class_<Activity, std::shared_ptr<Activity>>(m, "Activity")
      .def(py::init<>())
      .def("start", &Activity::Start)
      .def("save", &Activity::Save)
      .def("saved", [](Activity& self) { return py::bytes(self.Saved()); })
      .def("beacons", &Activity::Beacons)
      .def("publish", &Activity::Publish)
      .def("add_waiting", [](Activity& self, int change) { self.waiting += change; })
      .def("stack_is_wanted", &Activity::StackIsWanted)
      .def("show_stack", &Activity::ShowStack);

  py::class_<Beacon>(m, "Beacon")
      .def(py::init<int, std::string, std::shared_ptr<Activity>, std::shared_ptr<Stream>>())
      .def("stop", &Beacon::Stop)
      .def("farewells", &Beacon::Farewells)
      .def("begin", &Beacon::Begin)
      .def("withdraw", &Beacon::Withdraw)
      .def_property("verdict", &Beacon::Verdict, &Beacon::SetVerdict);

  py::class_<Status>(m, "Status")
      .def_property_readonly("gone",
                             [](Status& self) { return self.state == Status::State::kGone; })
      .def_property_readonly("silent",
                             [](Status& self) { return self.state == Status::State::kSilent; })
      .def_readonly("entered", &Status::entered)
      .def_readonly("waiting", &Status::waiting)
      .def_readonly("history", &Status::history)
      .def_readonly("report", &Status::report)
      .def_readonly("stack", &Status::stack)
      .def_readonly("verdict", &Status::verdict);

  m.attr("STACK") = +Request::kStack;
  m.attr("REPORT") = +Request::kReport;
  m.attr("SAVE") = +Request::kSave;
  auto probe = [](const std::vector<Contact>& beacons, double seconds, int wishes,
                  const std::string& verdict, const std::string& farewell) {
    // No guard object: at exit, taking the GIL back unwinds a daemon thread, which a destructor
    // would turn into an abort.
    PyThreadState* thread = PyEval_SaveThread();
    std::vector<Status> statuses = Probe(beacons, {wishes, verdict, farewell}, seconds);
    PyEval_RestoreThread(thread);
    return statuses;
  };
  m.def("probe", probe, py::arg("beacons"), py::arg("seconds"), py::arg("wishes") = 0,
        py::arg("verdict") = "", py::arg("farewell") = "");

  auto advance = [](Agreement& self, double seconds) {
    PyThreadState* thread = PyEval_SaveThread();
    Link::Progress progress = self.Advance(seconds);
    PyEval_RestoreThread(thread);
    if (progress == Link::Progress::kBroken) {
      PyErr_SetString(PyExc_ConnectionError, self.failure().c_str());
      throw py::error_already_set();
    }
    return progress == Link::Progress::kDone;
  };
  auto vote = [advance](Agreement& self, std::string_view ballot, double seconds) -> py::object {
    self.Vote(ballot);
    return advance(self, seconds) ? py::object(py::bytes(self.result())) : py::none();
  };
  py::class_<Agreement::Wait>(m, "Wait")
      .def_readonly("seconds", &Agreement::Wait::seconds)
      .def_readonly("votes", &Agreement::Wait::votes);
  py::class_<Agreement, std::shared_ptr<Agreement>>(m, "Agreement")
      .def(py::init<int, int, Agreement::Steps>())
      .def("vote", vote)
      .def("gather", &Agreement::Gather)
      .def("advance", advance)
      .def("result", [](Agreement& self) { return py::bytes(self.result()); })
      .def("waits", &Agreement::Waits)
      .def("release", &Agreement::Release)
      .def_property_readonly("messages_sent", &Agreement::messages_sent);
  m.def("merge_ballots", [](std::string_view left, std::string_view right) {
    return py::bytes(MergeBallots(left, right));
  });

  py::class_<Watchdog>(m, "Watchdog")
      .def(py::init<std::vector<Contact>, std::vector<int>, int, std::shared_ptr<Activity>>())
      .def("feed", &Watchdog::Feed)
      .def("stop", &Watchdog::Stop);
}

}  // namespace guard
