// Hooks into torch_xla's graph executor, by way of the calls that it makes to torch.
#include <pybind11/pybind11.h>

#include <optional>

#include "donation.h"
#include "graph.h"
#include "graph_key.h"
#include "reads.h"

namespace py = pybind11;

namespace device {
namespace {

lazy::PostOrder (*post_order)(void*, const std::vector<lazy::Value>&, lazy::Collection*);
void (*lock_device)(void*, lazy::Collection*);

// Every graph passes here before it is hashed, compiled or launched.
lazy::PostOrder RunPostOrder(void* executor, const std::vector<lazy::Value>& roots,
                             lazy::Collection* collection) {
  auto sort = [&](const auto& values) { return post_order(executor, values, collection); };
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
  lock_device(executor, collection);
}

void Install(const std::string& path) {
  if (post_order) return;
  Library xlac(path);
  InstallGraph(xlac);
  InstallGraphKey(xlac);
  InstallReads(xlac);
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
void CallBack(PyObject* function, bool argument) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE state = PyGILState_Ensure();
  std::optional<py::error_already_set> error;
  if (PyObject* result = PyObject_CallOneArg(function, argument ? Py_True : Py_False)) {
    Py_DECREF(result);
  } else {
    error.emplace();
  }
  PyGILState_Release(state);
  if (error) throw *error;
}

}  // namespace

PYBIND11_MODULE(_executor, m) {
  m.def("install", Install);
  m.def("swap_node_attributes", SwapNodeAttributes);
  m.def("set_lowering_settings", SetLoweringSettings);
  m.def("watch_reads", [](std::string prefix, py::function before_read) {
    PyObject* function = before_read.release().ptr();
    WatchReads(std::move(prefix), [function](bool depends) { CallBack(function, depends); });
  });
}

}  // namespace device
