#include "failures.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>

namespace device {
namespace {

using Task = std::function<void()>;

struct Dropped : std::runtime_error {
  using runtime_error::runtime_error;
};

void (*make_launch)(lazy::Launch*, void*, void*, void*, void*);
Task (*completer)(lazy::MultiWait*, Task);
void (*wait_for_launch)(lazy::MultiWait*);

std::atomic<int64_t> made, handed_over, unreported;
std::atomic<bool> has_dropped, is_stuck;
// These are never freed, as a launch may end while the process exits.
std::atomic<const Task*> explain_loss;
auto* failure_mutex = new std::mutex;
auto* failure = new std::string;
thread_local lazy::Launch* newest_launch = nullptr;
thread_local bool is_helper = false;

void SetFailure(const std::string& text) {
  std::lock_guard lock(*failure_mutex);
  *failure = text;
}

bool LacksInput(const lazy::Launch& launch) {
  return has_dropped && std::any_of(launch.parameters.begin(), launch.parameters.end(),
                                    [](const auto& buffer) { return !buffer->HasValue(); });
}

// On torch_xla's thread, which holds the device's lock.
void HandOver(lazy::Launch& launch, int64_t number, const Task& task) {
  bool is_dropped = unreported || is_stuck;
  if (!is_dropped && LacksInput(launch)) {
    is_dropped = true;
    unreported = number;
  } else if (!is_dropped) {
    try {
      task();
    } catch (const std::exception& error) {
      for (lazy::Unlocker& unlocker : launch.unlockers) unlocker.status = nullptr;
      std::string text = error.what();
      SetFailure(text.substr(0, text.find("\nException raised from")));  // A C++ stack follows.
      is_dropped = true;
      unreported = number;
    }
  }
  if (is_dropped) has_dropped = true;
  ++handed_over;
  if (is_dropped) throw Dropped(Failure());
}

void MakeLaunch(lazy::Launch* self, void* collection, void* inputs, void* results, void* program) {
  make_launch(self, collection, inputs, results, program);
  newest_launch = self;
}

// torch_xla calls it for a launch just after making it, and also for other work. The task keeps its
// launch alive.
Task Completer(lazy::MultiWait* self, Task task) {
  lazy::Launch* launch = std::exchange(newest_launch, nullptr);
  if (!launch || &launch->wait != self) return completer(self, std::move(task));
  return completer(
      self, [launch, number = ++made, task = std::move(task)] { HandOver(*launch, number, task); });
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
int64_t UnreportedLaunch() { return unreported; }

std::string Failure() {
  std::lock_guard lock(*failure_mutex);
  return *failure;
}

void Settle() {
  for (int waits = 0; handed_over < made && waits < 1000; ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Report() { unreported = 0; }

void DropLaunches(const std::string& reason) {
  if (!reason.empty()) SetFailure(reason);
  is_stuck = !reason.empty();
}

void CheckRead(const lazy::TensorData& tensor) {
  if (!has_dropped) return;
  if ((unreported && !is_helper) || (tensor.handle && !tensor.handle->HasValue())) ThrowFailure();
}

void CheckJointRead() {
  if (has_dropped) throw std::runtime_error("An XLA launch has failed: " + Failure());
}

void ThrowFailure() {
  if (const Task* explain = explain_loss) (*explain)();
  throw std::runtime_error(Failure());
}

}  // namespace device
