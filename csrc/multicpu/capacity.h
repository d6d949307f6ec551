#pragma once

#include <cstdint>
#include <stdexcept>

// The memory limit of each device. As on a chip, a result takes its memory when it is launched.
namespace multicpu {

struct OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

// 0 stands for no limit.
void SetMemoryLimit(int64_t bytes);
int64_t MemoryLimit();

// Counts the bytes that torch_xla holds. A negative number gives them back.
void Claim(int device, int64_t bytes);
// Throws OutOfMemory unless this many more would fit.
void RequireRoom(int device, int64_t bytes, const char* what);

}  // namespace multicpu
