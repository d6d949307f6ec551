// Keeps apart the state of devices that share a process, as the two cores of a TPU v2 or v3 do.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "lazy.h"
#include "library.h"

namespace device {

// Its index comes from `SlotOf` or `OwnSlot`.
template <typename State>
using ForEachDevice = std::array<State, 8>;

void InstallSiblings(const Library& xlac);

// Until this is called, all devices have slot 0. Call it once, before any thread uses a device.
void SeparateDevices(std::vector<int64_t> ordinals);

size_t SlotOf(const lazy::Device& device);
// That of the calling thread's default device.
size_t OwnSlot();

// For a wait for a device's lock, which torch_xla may begin with the GIL. The device may itself be
// waiting for a sibling, which needs the GIL to launch its part of a collective.
class LettingSiblingsRun {
 public:
  LettingSiblingsRun();
  LettingSiblingsRun(const LettingSiblingsRun&) = delete;
  ~LettingSiblingsRun();

 private:
  void* thread_state_ = nullptr;
};

}  // namespace device
