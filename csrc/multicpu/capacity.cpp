#include "capacity.h"

#include <atomic>
#include <string>

#include "buffer.h"

namespace multicpu {
namespace {

std::atomic<int64_t> limit{0};
auto* claims = new Ledger;

}  // namespace

void SetMemoryLimit(int64_t bytes) { limit = bytes; }

int64_t MemoryLimit() { return limit; }

void Claim(int device, int64_t bytes) {
  if (limit) claims->Add(device, bytes);
}

void RequireRoom(int device, int64_t bytes, const char* what) {
  if (!limit) return;
  if (int64_t free = limit - claims->Add(device, 0).bytes; bytes > free) {
    throw OutOfMemory(std::string(what) + " needs " + std::to_string(bytes) + " bytes, but only " +
                      std::to_string(free) +
                      " are free of MULTICPU_MEMORY_LIMIT=" + std::to_string(limit) + ".");
  }
}

}  // namespace multicpu
