// Lets the usual calls of a corrected operator go straight to torch_xla's kernel.
//
// Entering a kernel in Python costs more than tracing the operator does. So a check of the
// arguments' kinds goes in front of that kernel.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace device {

// Each argument has one kind. patching/shortcuts.py has the same bits, and says what they mean.
enum Kind : uint32_t {
  kFloat32Array = 1 << 0,
  kFloat32Scalar = 1 << 1,
  kOtherFloatArray = 1 << 2,
  kOtherFloatScalar = 1 << 3,
  kBools = 1 << 4,
  kLongs = 1 << 5,
  kOtherTensor = 1 << 6,
  kNumber = 1 << 7,
  kNone = 1 << 8,
  kFloat32Dtype = 1 << 9,
  kOtherNatural = 1 << 10,
  kNegative = 1 << 11,
  kDims = 1 << 12,
  kOther = 1 << 13,
  kAny = (1 << 14) - 1,
};

// An overload's newest kernel for a dispatch key. Keys have c10's numbers.
uintptr_t FindKernel(const std::string& name, const std::string& overload, uint16_t key);

// A call that would reach the overload's kernel in Python for `key` reaches `stock` instead, if its
// arguments each have one of their `usual` kinds. No thread may call the overload meanwhile.
void AddShortcut(const std::string& name, const std::string& overload, uint16_t key,
                 uintptr_t stock, std::vector<uint32_t> usual);

// From now on, all calls reach the kernels in Python.
void CloseShortcuts();

}  // namespace device
