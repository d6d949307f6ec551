#include "graph.h"

#include <atomic>

#include "tracing.h"

namespace device {
namespace {

const std::vector<lazy::Output>& (*operands)(const lazy::Node*);
const char* (*name_of)(const lazy::OpKind*);
lazy::OpKind (*kind_named)(const std::string&);
lazy::DeviceContext* (*context_of)(void*, const lazy::Device&);
void (*register_tensor)(void*, void*);

// torch_xla keeps its tensors in an arena of its own, and shows it only when it adds one.
std::atomic<void*> arena;

void RegisterTensor(void* self, void* tensor) {
  arena.store(self, std::memory_order_relaxed);
  register_tensor(self, tensor);
  NoteTensor(**static_cast<std::shared_ptr<lazy::TensorData>*>(tensor));
}

}  // namespace

void InstallGraph(const Library& xlac) {
  xlac.Find("_ZNK5torch4lazy4Node8operandsEv", &operands);
  xlac.Find("_ZNK3c106Symbol12toQualStringEv", &name_of);
  xlac.Find("_ZN3c106Symbol14fromQualStringERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
            &kind_named);
  xlac.Find(
      "_ZN5torch4lazy17LazyGraphExecutor18DeviceContextArena16GetDeviceContextERKNS0_"
      "13BackendDeviceE",
      &context_of);
  xlac.Redirect(
      "_ZN5torch4lazy17LazyGraphExecutor18DeviceContextArena14RegisterTensorESt10shared_ptrINS0_"
      "10LazyTensor4DataEE",
      RegisterTensor, &register_tensor);
}

const std::vector<lazy::Output>& Operands(const lazy::Node* node) { return operands(node); }

const char* NameOf(lazy::OpKind kind) { return name_of(&kind); }

lazy::OpKind KindNamed(const std::string& name) { return kind_named(name); }

std::vector<std::shared_ptr<lazy::TensorData>> LiveTensors(const lazy::Device& device) {
  // Declared before the lock, which the last owner of a tensor takes when it lets go.
  std::vector<std::shared_ptr<lazy::TensorData>> tensors;
  if (void* known = arena.load(std::memory_order_relaxed)) {
    lazy::DeviceContext* context = context_of(known, device);
    std::lock_guard<std::mutex> lock(context->lock);
    tensors.reserve(context->tensors.size());
    for (const auto& entry : context->tensors) {
      if (auto tensor = entry.second.lock()) tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

}  // namespace device
