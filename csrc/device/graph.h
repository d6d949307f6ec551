// Looks at torch_xla's pending graph and its live tensors.
#pragma once

#include <string>

#include "lazy.h"
#include "library.h"

namespace device {

void InstallGraph(const Library& xlac);

const std::vector<lazy::Output>& Operands(const lazy::Node* node);
const char* NameOf(lazy::OpKind kind);
lazy::OpKind KindNamed(const std::string& name);

std::vector<std::shared_ptr<lazy::TensorData>> LiveTensors(const lazy::Device& device);

}  // namespace device
