#include "donation.h"

#include <algorithm>
#include <utility>

#include "graph.h"

namespace device {
namespace {

constexpr int64_t kNoTensor = -1;

// The buffers that this thread's launch spares, and the ids that they had.
thread_local std::vector<std::pair<std::shared_ptr<lazy::BufferInfo>, int64_t>> spared;

}  // namespace

void SpareHeldBuffers(const lazy::PostOrder& launch, const lazy::Device& device,
                      const InputsOf& inputs_of) {
  std::vector<const lazy::Buffer*> held;
  std::vector<lazy::Value> left_pending;
  for (const auto& tensor : LiveTensors(device)) {
    if (tensor->handle) {
      held.push_back(tensor->handle.get());
    } else if (lazy::Value value = tensor->ir_value; value.node) {
      left_pending.push_back(std::move(value));
    }
  }
  if (!left_pending.empty()) {
    for (const auto& buffer : inputs_of(left_pending).parameters) held.push_back(buffer.get());
  }
  std::sort(held.begin(), held.end());
  for (const auto& buffer : launch.parameters) {
    if (buffer->info && std::binary_search(held.begin(), held.end(), buffer.get())) {
      spared.emplace_back(buffer->info, std::exchange(buffer->info->tensor_id, kNoTensor));
    }
  }
}

void EndSparing() {
  for (; !spared.empty(); spared.pop_back()) spared.back().first->tensor_id = spared.back().second;
}

}  // namespace device
