#include "donation.h"

#include <algorithm>

#include "graph.h"

namespace device {
namespace {

// Turns an id into one that no tensor has, and back. -1 stands for no tensor, and stays.
int64_t Flipped(int64_t id) { return -2 - id; }

}  // namespace

void SpareHeldBuffers(const lazy::PostOrder& launch, const lazy::Device& device,
                      const InputsOf& inputs_of) {
  std::vector<lazy::Buffer*> inputs;
  inputs.reserve(launch.parameters.size());
  for (const auto& buffer : launch.parameters) {
    if (!buffer->info) continue;
    int64_t& id = buffer->info->tensor_id;
    id = std::max(id, Flipped(id));  // An earlier launch may have spared it.
    inputs.push_back(buffer.get());
  }
  std::sort(inputs.begin(), inputs.end());
  auto spare = [&](lazy::Buffer* buffer) {
    if (!std::binary_search(inputs.begin(), inputs.end(), buffer)) return;
    int64_t& id = buffer->info->tensor_id;
    id = std::min(id, Flipped(id));
  };

  std::vector<lazy::Value> left_pending;
  for (const auto& tensor : LiveTensors(device)) {
    if (tensor->handle) {
      spare(tensor->handle.get());
    } else if (lazy::Value value = tensor->ir_value; value.node) {
      left_pending.push_back(std::move(value));
    }
  }
  if (left_pending.empty()) return;
  for (const auto& buffer : inputs_of(left_pending).parameters) spare(buffer.get());
}

}  // namespace device
