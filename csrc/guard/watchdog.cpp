#include "watchdog.h"

#include <unistd.h>

#include <chrono>
#include <ctime>
#include <sstream>
#include <thread>

namespace guard {
namespace {

constexpr double kTickSeconds = 0.25;

double CpuSeconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

}  // namespace

Watchdog::Watchdog(std::vector<Contact> beacons, std::vector<int> ranks, int own_rank,
                   std::shared_ptr<Activity> activity)
    : state_(std::make_shared<State>()), pid_(getpid()) {
  state_->beacons = std::move(beacons);
  state_->ranks = std::move(ranks);
  state_->own_rank = own_rank;
  state_->activity = std::move(activity);
  std::thread([state = state_] { Watch(*state); }).detach();
}

void Watchdog::Feed(double seconds, bool device_busy) {
  std::lock_guard lock(state_->mutex);
  state_->seconds_left = seconds;
  state_->device_busy = device_busy;
}

void Watchdog::Stop() {
  if (getpid() != pid_) return;
  std::lock_guard lock(state_->mutex);
  state_->stopped = true;
  state_->wake.notify_one();
}

void Watchdog::Watch(State& state) {
  std::unique_lock lock(state.mutex);
  // Counts ticks and not the clock, so time spent suspended (Ctrl-Z, a debugger) is free.
  for (double cpu = CpuSeconds(); state.seconds_left > 0; cpu = CpuSeconds()) {
    auto tick = std::chrono::duration<double>(kTickSeconds);
    if (state.wake.wait_for(lock, tick, [&] { return state.stopped; })) return;
    bool asleep = CpuSeconds() - cpu < 0.1 * kTickSeconds;
    if (state.device_busy || asleep) state.seconds_left -= kTickSeconds;
  }
  lock.unlock();
  Fire(state);
}

void Watchdog::Fire(const State& state) {
  std::ostringstream report;
  report << "xlax: the XLA device of rank " << state.own_rank
         << " has stalled past the group's timeout, and the call that waits for it cannot be made"
            " to raise. Ending the process with code "
         << kStalledExitCode << ". Each rank's last calls:\n";
  state.activity->Save();
  std::vector<Status> statuses = Probe(state.beacons, {Request::kSave}, 2.0);
  for (size_t i = 0; i < statuses.size(); ++i) {
    if (state.ranks[i] == state.own_rank) {  // Its beacon has stopped if the process is exiting.
      statuses[i].state = Status::State::kAlive;
      statuses[i].history = state.activity->History();
    }
    report << "  rank " << state.ranks[i] << ":";
    if (statuses[i].state == Status::State::kGone) report << " has exited or was killed";
    if (statuses[i].state == Status::State::kSilent) report << " does not answer";
    report << "\n";
    std::istringstream calls(statuses[i].history);
    for (std::string call; std::getline(calls, call);) report << "    " << call << "\n";
  }
  if (std::string path = state.activity->Saved(); !path.empty()) {
    report << "This rank's flight record is " << path << "\n";
  }
  const std::string text = report.str();
  [[maybe_unused]] ssize_t written = write(STDERR_FILENO, text.data(), text.size());
  _exit(kStalledExitCode);
}

}  // namespace guard
