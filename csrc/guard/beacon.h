#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace guard {

// What one rank is doing, across all of its groups. Any thread may use it.
class Activity {
 public:
  void Record(std::string call);
  // The last few calls, oldest first, one a line.
  std::string History();

  // Only Python can read its stack. It does so while `StackIsWanted`, that is, for a while after a
  // call of `Stack`, which gives nothing if Python has been stuck since.
  bool StackIsWanted();
  void ShowStack(std::string stack);
  std::string Stack();

  // How many threads are waiting for other ranks.
  std::atomic<int> waiting{0};

 private:
  static constexpr size_t kKept = 4;
  std::mutex mutex_;
  std::string calls_[kKept];
  size_t recorded_ = 0;
  std::string stack_;
  std::chrono::steady_clock::time_point wanted_until_, fresh_until_;
};

// Answers the other ranks of one group from its own thread, even while Python is stuck. So a rank
// that does not answer is frozen or cut off, and one that refuses the connection is gone.
//
// A request is the group's token, a verdict (why the group failed) and a farewell (why the caller
// is about to leave). The last two may be empty. A reply is the token, `entered`, `waiting`, the
// history, the verdict and the stack. NUL separates fields.
class Beacon {
 public:
  // Borrows a listening socket.
  Beacon(int listener, std::string token, std::shared_ptr<Activity> activity);
  ~Beacon() { Stop(); }

  void Stop();
  // Only the first verdict is kept.
  void SetVerdict(const std::string& verdict);
  std::string Verdict();
  std::vector<std::string> Farewells();

  // The number of the last collective that this rank has called.
  std::atomic<int64_t> entered{0};

 private:
  void Serve();
  std::string Answer(const std::string& request);

  const int listener_;
  const std::string token_;
  const std::shared_ptr<Activity> activity_;
  const pid_t pid_;
  std::atomic<bool> stopped_{false};
  std::mutex mutex_;
  std::string verdict_;
  std::vector<std::string> farewells_;
  std::thread thread_;
};

inline constexpr size_t kMaxMessageBytes = 1 << 20;
std::vector<std::string> SplitFields(const std::string& message);

}  // namespace guard
