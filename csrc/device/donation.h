// Keeps a launch from donating a buffer that another tensor still needs.
//
// torch_xla reuses the buffer of a tensor that was written in place. But a copy, an alias, or a
// graph that is not part of the launch may hold that same buffer.
#pragma once

#include <functional>

#include "lazy.h"

namespace device {

using InputsOf = std::function<lazy::PostOrder(const std::vector<lazy::Value>&)>;

// Call it once the tensors of the launch have given up their graphs.
void SpareHeldBuffers(const lazy::PostOrder& launch, const lazy::Device& device,
                      const InputsOf& inputs_of);

// Call it once the launch has chosen its donors. Until then the spared buffers lack their tensors'
// ids, by which `torch.compile` tells a graph's inputs from its constants.
void EndSparing();

}  // namespace device
