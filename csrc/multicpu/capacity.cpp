#include "capacity.h"

#include <atomic>
#include <map>
#include <mutex>
#include <string>

namespace multicpu {
namespace {

std::atomic<int64_t> limit{0};

int64_t AddToClaims(int device, int64_t bytes) {
  // Never freed: torch_xla drops buffers from static destructors.
  static auto* mutex = new std::mutex;
  static auto* claims = new std::map<int, int64_t>;
  std::lock_guard lock(*mutex);
  return (*claims)[device] += bytes;
}

}  // namespace

void SetMemoryLimit(int64_t bytes) { limit = bytes; }

int64_t MemoryLimit() { return limit; }

void Claim(int device, int64_t bytes) {
  if (limit) AddToClaims(device, bytes);
}

void RequireRoom(int device, int64_t bytes, const char* what) {
  if (!limit) return;
  if (int64_t free = limit - AddToClaims(device, 0); bytes > free) {
    throw OutOfMemory(std::string(what) + " needs " + std::to_string(bytes) + " bytes, but only " +
                      std::to_string(free) +
                      " are free of MULTICPU_MEMORY_LIMIT=" + std::to_string(limit) + ".");
  }
}

}  // namespace multicpu
