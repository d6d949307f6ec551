// Lets a bare number name an XLA device, as in `tensor.to(1)`.
#pragma once

namespace device {

// Needs torch, but not torch_xla. Errors are std::runtime_error.
void TakeBareIndices(bool takes);

}  // namespace device
