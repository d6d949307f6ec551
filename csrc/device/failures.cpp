#include "failures.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>

#include "siblings.h"

namespace device {
namespace {

using Task = std::function<void()>;

struct Dropped : std::runtime_error {
  using runtime_error::runtime_error;
};

void (*make_launch)(lazy::Launch*, lazy::Collection*, void*, void*, void*);
Task (*completer)(lazy::MultiWait*, Task);
void (*wait_for_launch)(lazy::MultiWait*);

struct Queue {
  std::string failure() {
    std::lock_guard lock(mutex);
    return text;
  }
  void set_failure(const std::string& reason) {
    std::lock_guard lock(mutex);
    text = reason;
  }

  std::atomic<int64_t> on_their_way{0}, unreported{0};
  std::atomic<bool> is_stuck{false};
  std::mutex mutex;
  std::string text;
};

std::atomic<int64_t> made;
std::atomic<bool> has_dropped;
// These are never freed, as a launch may end while the process exits.
std::atomic<const Task*> explain_loss;
auto& devices = *new ForEachDevice<Queue>;
thread_local lazy::Launch* newest_launch = nullptr;
thread_local Queue* newest_device = nullptr;
thread_local bool is_helper = false;

bool LacksInput(const lazy::Launch& launch) {
  return has_dropped && std::any_of(launch.parameters.begin(), launch.parameters.end(),
                                    [](const auto& buffer) { return !buffer->HasValue(); });
}

// On torch_xla's thread, which holds the device's lock.
void HandOver(Queue& queue, lazy::Launch& launch, int64_t number, const Task& task) {
  bool is_dropped = queue.unreported || queue.is_stuck;
  if (!is_dropped && LacksInput(launch)) {
    is_dropped = true;
    queue.unreported = number;
  } else if (!is_dropped) {
    try {
      task();
    } catch (const std::exception& error) {
      for (lazy::Unlocker& unlocker : launch.unlockers) unlocker.status = nullptr;
      std::string text = error.what();
      // A C++ stack follows.
      queue.set_failure(text.substr(0, text.find("\nException raised from")));
      is_dropped = true;
      queue.unreported = number;
    }
  }
  if (is_dropped) has_dropped = true;
  --queue.on_their_way;
  if (is_dropped) throw Dropped(queue.failure());
}

void MakeLaunch(lazy::Launch* self, lazy::Collection* collection, void* inputs, void* results,
                void* program) {
  newest_device = &devices[SlotOf(collection->device)];
  make_launch(self, collection, inputs, results, program);
  newest_launch = self;
}

// torch_xla calls it for a launch just after making it, and also for other work. The task keeps its
// launch alive.
Task Completer(lazy::MultiWait* self, Task task) {
  lazy::Launch* launch = std::exchange(newest_launch, nullptr);
  if (!launch || &launch->wait != self) return completer(self, std::move(task));
  ++newest_device->on_their_way;
  return completer(self, [queue = newest_device, launch, number = ++made, task = std::move(task)] {
    HandOver(*queue, *launch, number, task);
  });
}

void WaitForLaunch(lazy::MultiWait* self) {
  try {
    return wait_for_launch(self);
  } catch (const Dropped&) {
  }
  ThrowFailure();
}

}  // namespace

void InstallFailures(const Library& xlac) {
  xlac.Redirect(
      "_ZN5torch4lazy17LazyGraphExecutor5AsyncC2EPNS1_20SyncTensorCollectionESt6vectorISt10shared_"
      "ptrINS0_11BackendDataEESaIS8_EESA_S6_INS1_17CachedComputationEE",
      MakeLaunch, &make_launch);
  xlac.Redirect("_ZN5torch4lazy9MultiWait9CompleterESt8functionIFvvEE", Completer, &completer);
  xlac.Redirect("_ZN5torch4lazy9MultiWait4WaitEv", WaitForLaunch, &wait_for_launch);
}

void OnLostRead(Task explain) { explain_loss = new Task(std::move(explain)); }

void MarkHelperThread(bool is_one) { is_helper = is_one; }
bool IsHelperThread() { return is_helper; }

int64_t Launches() { return made; }
bool HasDropped() { return has_dropped; }
int64_t UnreportedLaunch() { return devices[OwnSlot()].unreported; }
std::string Failure() { return devices[OwnSlot()].failure(); }

void Settle() {
  for (int waits = 0; devices[OwnSlot()].on_their_way && waits < 1000; ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Report() { devices[OwnSlot()].unreported = 0; }

void DropLaunches(const std::string& reason) {
  Queue& queue = devices[OwnSlot()];
  if (!reason.empty()) queue.set_failure(reason);
  queue.is_stuck = !reason.empty();
}

void CheckRead(const lazy::TensorData& tensor) {
  if (!has_dropped) return;
  bool is_unreported = devices[SlotOf(tensor.device)].unreported && !is_helper;
  if (is_unreported || (tensor.handle && !tensor.handle->HasValue())) ThrowFailure();
}

void CheckJointRead() {
  if (has_dropped) throw std::runtime_error("An XLA launch has failed: " + Failure());
}

void ThrowFailure() {
  if (const Task* explain = explain_loss) (*explain)();
  throw std::runtime_error(Failure());
}

}  // namespace device
