#include "buffer.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>

#include "queue.h"

namespace multicpu {
namespace {

std::atomic<uint64_t> next_id{0};
auto* allocations = new Ledger;

}  // namespace

MemoryUse Ledger::Add(int device, int64_t bytes) {
  std::lock_guard lock(mutex_);
  MemoryUse& use = uses_[device];
  use.bytes += bytes;
  use.peak_bytes = std::max(use.peak_bytes, use.bytes);
  return use;
}

MemoryUse MemoryUseOf(int device) { return allocations->Add(device, 0); }

std::shared_ptr<void> AllocateAligned(size_t bytes) {
  return {::operator new(std::max<size_t>(bytes, 1), std::align_val_t{kAlignment}),
          [](void* memory) { ::operator delete(memory, std::align_val_t{kAlignment}); }};
}

Buffer::Buffer(Shape shape, int device, std::shared_ptr<Event> ready)
    : id(next_id++), shape(std::move(shape)), device(device), ready(std::move(ready)) {}

Buffer::Buffer(Shape shape, int device, std::shared_ptr<const void> memory)
    : id(next_id++),
      shape(std::move(shape)),
      device(device),
      ready(Event::Completed()),
      host_memory(std::move(memory)),
      data_(host_memory.get()) {
  Allocate();
}

Buffer::~Buffer() {
  if (allocated_) allocations->Add(device, -static_cast<int64_t>(shape.bytes));
  Queue::Of(device).ReleaseBuffer(id, shape.bytes);
}

void Buffer::Allocate() {
  allocated_ = true;
  allocations->Add(device, shape.bytes);
}

void Buffer::Donate() {
  std::lock_guard lock(mutex_);
  donated_ = true;
}

bool Buffer::IsDonated() {
  std::lock_guard lock(mutex_);
  return donated_;
}

Failure Buffer::Read(void* destination) {
  if (Failure failure = ready->Await()) return failure;
  std::lock_guard lock(mutex_);
  if (donated_) return kDonatedMessage;
  if (shape.bytes) std::memcpy(destination, data_, shape.bytes);
  return {};
}

}  // namespace multicpu
