#include "accelerator.h"

#include <atomic>
#include <cstdint>
#include <optional>

#include "library.h"

namespace device {
namespace {

enum class DeviceType : int8_t { kXla = 9 };  // As c10 numbers them.

std::optional<DeviceType> (*get_accelerator)(bool);
std::atomic<bool> is_xla;

// torch's argument parser insists on an accelerator. Callers that can do without one go on to use
// streams and hooks that XLA lacks, so they get torch's own answer.
std::optional<DeviceType> GetAccelerator(bool insists) {
  return insists && is_xla ? DeviceType::kXla : get_accelerator(insists);
}

}  // namespace

void TakeBareIndices(bool takes) {
  is_xla = takes;
  if (get_accelerator) return;
  Library("libtorch_python.so")
      .Redirect("_ZN2at11accelerator14getAcceleratorEb", GetAccelerator, &get_accelerator);
}

}  // namespace device
