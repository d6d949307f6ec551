#include "siblings.h"

#include <Python.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace device {
namespace {

// As c10 has them.
struct AtenDevice {
  int8_t type, index;
};
struct DeviceGuard {
  AtenDevice (**vtable)(const DeviceGuard*);
};
constexpr int kXla = 9, kGetDevice = 2;

// It is never freed, as a launch may end while the process exits.
auto& separate = *new std::vector<int64_t>;
const DeviceGuard* guard;
std::vector<lazy::Unlocker> (*lock_devices)(void*, void*);

std::vector<lazy::Unlocker> LockDevices(void* arena, void* devices) {
  LettingSiblingsRun meanwhile;
  return lock_devices(arena, devices);
}

}  // namespace

void InstallSiblings(const Library& xlac) {
  xlac.Redirect(
      "_ZN5torch4lazy17LazyGraphExecutor17DeviceLockerArena11LockDevicesERKSt3setINS0_"
      "13BackendDeviceESt4lessIS4_ESaIS4_EE",
      LockDevices, &lock_devices);
}

void SeparateDevices(std::vector<int64_t> ordinals) {
  if (ordinals.size() > ForEachDevice<char>().size()) {
    throw std::runtime_error("a process can drive at most 8 devices from threads");
  }
  const DeviceGuard** guards;
  Library("libc10.so").Find("_ZN3c104impl26device_guard_impl_registryE", &guards);
  guard = guards[kXla];
  separate = std::move(ordinals);
}

size_t SlotOf(const lazy::Device& device) {
  auto found = std::find(separate.begin(), separate.end(), device.ordinal);
  return found == separate.end() ? 0 : found - separate.begin();
}

size_t OwnSlot() { return guard ? guard->vtable[kGetDevice](guard).index : 0; }

LettingSiblingsRun::LettingSiblingsRun() {
  if (guard && Py_IsInitialized() && PyGILState_Check()) thread_state_ = PyEval_SaveThread();
}

LettingSiblingsRun::~LettingSiblingsRun() {
  if (thread_state_) PyEval_RestoreThread(static_cast<PyThreadState*>(thread_state_));
}

}  // namespace device
