#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "activity.h"
#include "probe.h"

namespace guard {

inline constexpr int kStalledExitCode = 70;

// Ends the process, with each rank's last calls on stderr, unless it is fed in time. It never takes
// the GIL, so it works when a thread that holds the GIL is stuck on the device.
class Watchdog {
 public:
  Watchdog(std::vector<Contact> beacons, std::vector<int> ranks, int own_rank,
           std::shared_ptr<Activity> activity);
  ~Watchdog() { Stop(); }

  // Allows `seconds` until the next feeding. If the device is not known to be busy, only time in
  // which the process sleeps counts: a long computation that holds the GIL is no stall.
  void Feed(double seconds, bool device_busy);
  void Stop();

 private:
  struct State {
    std::vector<Contact> beacons;
    std::vector<int> ranks;
    int own_rank;
    std::shared_ptr<Activity> activity;
    std::mutex mutex;
    std::condition_variable wake;
    double seconds_left = 1e18;
    bool device_busy = false;
    bool stopped = false;
  };

  static void Watch(State& state);
  [[noreturn]] static void Fire(const State& state);

  // Shared with the thread, which is detached so that it can watch the interpreter's exit too.
  const std::shared_ptr<State> state_;
  const pid_t pid_;
};

}  // namespace guard
