// Hooks into torch_xla's graph executor, by way of the calls that it makes to torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <optional>

#include "accelerator.h"
#include "donation.h"
#include "failures.h"
#include "graph.h"
#include "graph_key.h"
#include "precision.h"
#include "reads.h"
#include "runtime.h"
#include "shortcuts.h"
#include "siblings.h"
#include "tracing.h"

namespace py = pybind11;

namespace device {
namespace {

lazy::PostOrder (*post_order)(void*, const std::vector<lazy::Value>&, lazy::Collection*);
void (*lock_device)(void*, lazy::Collection*);

thread_local bool is_sorting = false, has_lock = false;

// torch locks the device in here for each input that has no buffer yet.
lazy::PostOrder Sort(void* executor, const std::vector<lazy::Value>& roots,
                     lazy::Collection* collection) {
  has_lock = HasDropped() && !collection->indices.empty() && IsSpmd(collection->device);
  if (has_lock) lock_device(executor, collection);
  is_sorting = true;
  std::unique_ptr<bool, void (*)(bool*)> ended(&is_sorting, [](bool* flag) { *flag = false; });
  return post_order(executor, roots, collection);
}

// Every graph passes here before it is hashed, compiled or launched.
lazy::PostOrder RunPostOrder(void* executor, const std::vector<lazy::Value>& roots,
                             lazy::Collection* collection) {
  auto sort = [&](const auto& values) { return Sort(executor, values, collection); };
  BeginGraph();
  EndSparing();  // The last launch may have failed to compile.
  lazy::PostOrder graph = sort(roots);
  CheckLaunch(graph, *collection);
  CompleteKey(roots, graph);
  if (collection->stores_results && collection->may_donate) {
    SpareHeldBuffers(graph, collection->device, sort);
  }
  return graph;
}

// Every launch passes here once it is compiled. A graph that is only hashed or compiled does not.
void LockDevice(void* executor, lazy::Collection* collection) {
  EndSparing();
  CheckExecution(*collection);
  {
    LettingSiblingsRun meanwhile;
    lock_device(executor, collection);
  }
  if (!collection->stores_results && collection->may_donate) CheckJointRead();
  // torch would next look at the first shard of an input that has none.
  if (is_sorting && (has_lock || UnreportedLaunch()) && IsSpmd(collection->device)) {
    throw std::runtime_error(Failure());
  }
}

void Install(const std::string& path) {
  if (post_order) return;
  Library xlac(path);
  InstallTracing(xlac);
  InstallGraph(xlac);
  InstallGraphKey(xlac);
  InstallReads(xlac);
  InstallFailures(xlac);
  InstallRuntime(xlac);
  InstallSiblings(xlac);
  xlac.Redirect(
      "_ZN5torch4lazy17LazyGraphExecutor12RunPostOrderERKSt6vectorINS0_5ValueESaIS3_EEPNS1_"
      "20SyncTensorCollectionE",
      RunPostOrder, &post_order);
  xlac.Redirect(
      "_ZN5torch4lazy17LazyGraphExecutor23TensorCollectionBarrierEPNS1_20SyncTensorCollectionE",
      LockDevice, &lock_device);
}

// From any thread. No guard object: at exit, taking the GIL unwinds a daemon thread, which a
// destructor would turn into an abort.
template <typename Call>
void CallBack(Call call) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE state = PyGILState_Ensure();
  std::optional<py::error_already_set> error;
  if (PyObject* result = call()) {
    Py_DECREF(result);
  } else {
    error.emplace();
  }
  PyGILState_Release(state);
  if (error) throw *error;
}

PyObject* on_alarm;
std::atomic<bool> is_ringing;

// The alarm comes in the middle of an operator, so Python calls back between two instructions.
void RingSoon() {
  auto ring = [](void*) {
    is_ringing = false;
    PyObject* result = PyObject_CallFunction(on_alarm, "l", TensorsSinceAlarmWasSet());
    Py_XDECREF(result);
    return result ? 0 : -1;
  };
  if (!is_ringing.exchange(true) && Py_AddPendingCall(ring, nullptr) != 0) is_ringing = false;
}

void RingNow() {
  CallBack([] { return PyObject_CallFunction(on_alarm, "l", TensorsSinceAlarmWasSet()); });
}

}  // namespace

PYBIND11_MODULE(_executor, m) {
  m.def("install", Install);
  m.def("find_kernel", FindKernel);
  m.def("add_shortcut", AddShortcut);
  m.def("close_shortcuts", CloseShortcuts);
  m.def("swap_node_attributes", SwapNodeAttributes);
  m.def("set_lowering_settings", SetLoweringSettings);
  m.def("set_least_precision", SetLeastPrecision);
  m.def("watch_reads", [](std::string prefix, py::function before_read) {
    PyObject* function = before_read.release().ptr();
    WatchReads(std::move(prefix), [function](bool depends) {
      CallBack([&] { return PyObject_CallOneArg(function, depends ? Py_True : Py_False); });
    });
  });
  m.def("on_lost_read", [](py::function explain) {
    PyObject* function = explain.release().ptr();
    OnLostRead([function] { CallBack([&] { return PyObject_CallNoArgs(function); }); });
  });
  m.def("set_alarm", [](int64_t quiet, py::function alarm, bool at_once) {
    Py_XSETREF(on_alarm, alarm.release().ptr());
    SetAlarm(quiet, at_once ? RingNow : RingSoon);
  });
  m.def("mark_rank_thread", MarkRankThread);
  // The caller keeps `report` alive, since a thread may end without the GIL.
  m.def("report_nodes", [](py::handle report) {
    if (report.is_none()) return ReportNodes(nullptr);
    ReportNodes([function = report.ptr()](const std::string& node) {
      CallBack([&] { return PyObject_CallFunction(function, "s", node.c_str()); });
    });
  });
  m.def("separate_devices", SeparateDevices);
  m.def("tensors_made", TensorsMade);
  m.def("mark_helper_thread", MarkHelperThread);
  m.def("is_helper_thread", IsHelperThread);
  m.def("launches", Launches);
  m.def("has_dropped", HasDropped);
  m.def("unreported_launch", UnreportedLaunch);
  m.def("failure", Failure);
  m.def("settle", Settle, py::call_guard<py::gil_scoped_release>());
  m.def("report", Report);
  m.def("drop_launches", DropLaunches);
  m.def("rename_devices", RenameDevices);
  m.def("take_bare_indices", TakeBareIndices);
}

}  // namespace device
