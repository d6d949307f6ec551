#include "reads.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <unordered_set>
#include <utility>

#include "failures.h"
#include "graph.h"
#include "siblings.h"

namespace device {
namespace {

struct Watcher {
  std::string prefix;
  std::function<void(bool)> before_read;
};

void (*wait_for_device)(void*, const lazy::Device&);
std::atomic<const Watcher*> watcher;  // It is never freed, as a read may come while Python exits.
// Whether the graph that this thread last collected must not run.
thread_local bool is_refused = false;

[[noreturn]] void Refuse() {
  throw std::runtime_error(
      "This call would run a fused xlax collective on its own, and the step would then run it "
      "again. Make the call after the fused() block or the backward pass, or call "
      "torch.xla.synchronize() first.");
}

bool IsCollective(const lazy::Node* node) {
  thread_local std::unordered_map<uint32_t, bool> known;
  auto [entry, is_new] = known.try_emplace(node->op.symbol);
  if (is_new) entry->second = std::string(NameOf(node->op)).rfind(watcher.load()->prefix, 0) == 0;
  return entry->second;
}

bool DependsOnCollective(const lazy::Node* root) {
  std::vector<const lazy::Node*> stack{root};
  std::unordered_set<const lazy::Node*> seen{root};
  while (!stack.empty()) {
    const lazy::Node* node = stack.back();
    stack.pop_back();
    if (IsCollective(node)) return true;
    for (const lazy::Output& operand : Operands(node)) {
      if (seen.insert(operand.node).second) stack.push_back(operand.node);
    }
  }
  return false;
}

// torch_xla always passes the `device` field of the tensor that it is about to read.
void WaitForDevice(void* executor, const lazy::Device& device) {
  const auto* tensor = reinterpret_cast<const lazy::TensorData*>(
      reinterpret_cast<const char*>(&device) - offsetof(lazy::TensorData, device));
  if (const Watcher* watching = watcher; watching && !IsHelperThread()) {
    const lazy::Node* root = tensor->handle ? nullptr : tensor->ir_value.node.get();
    watching->before_read(root && DependsOnCollective(root));
  }
  {
    LettingSiblingsRun meanwhile;
    wait_for_device(executor, device);
  }
  CheckRead(*tensor);
}

}  // namespace

void InstallReads(const Library& xlac) {
  xlac.Redirect("_ZN5torch4lazy17LazyGraphExecutor13DeviceBarrierERKNS0_13BackendDeviceE",
                WaitForDevice, &wait_for_device);
}

void WatchReads(std::string prefix, std::function<void(bool)> before_read) {
  watcher = new Watcher{std::move(prefix), std::move(before_read)};
}

void BeginGraph() { is_refused = false; }

void CheckLaunch(const lazy::PostOrder& graph, const lazy::Collection& collection) {
  if (!watcher || (collection.stores_results && collection.may_donate)) return;
  if (std::none_of(graph.nodes.begin(), graph.nodes.end(), IsCollective)) return;
  if (collection.stores_results) Refuse();
  is_refused = true;
}

void CheckExecution(const lazy::Collection& collection) {
  if (std::exchange(is_refused, false) && !collection.indices.empty()) Refuse();
}

}  // namespace device
