// Raises the precision of the matmuls and convolutions in a program.
//
// torch_xla leaves its own setting out of `einsum`, of transposed convolutions, and of the
// gradients of all convolutions.
#pragma once

#include <string>
#include <string_view>

namespace device {

// Each is a PrecisionConfig::Precision of XLA: 0 for its default, 1 for high and 2 for highest.
void SetLeastPrecision(int of_matmuls, int of_convolutions);

// Takes and gives a serialized HloModuleProto.
std::string WithLeastPrecision(std::string_view module);

}  // namespace device
