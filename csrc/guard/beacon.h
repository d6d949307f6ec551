#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace guard {

// What this process is doing, across all of its groups. Any thread may use it.
class Activity {
 public:
  static Activity& Get();

  void Record(std::string call);
  // The last few calls, oldest first, one a line.
  std::string History();

  // How many threads are waiting for other ranks.
  std::atomic<int> waiting{0};

 private:
  static constexpr size_t kKept = 4;
  std::mutex mutex_;
  std::string calls_[kKept];
  size_t recorded_ = 0;
};

// Answers the other ranks of one group from its own thread, even while Python is stuck. So a rank
// that does not answer is frozen or cut off, and one that refuses the connection is gone.
//
// A request is the group's token and, optionally, a verdict: the reason why the group failed. A
// reply is the token, `entered`, `waiting`, the history and the verdict. NUL separates fields.
class Beacon {
 public:
  // Borrows a listening socket.
  Beacon(int listener, std::string token);
  ~Beacon() { Stop(); }

  void Stop();
  // Only the first verdict is kept.
  void SetVerdict(const std::string& verdict);
  std::string Verdict();

  // The number of the last collective that this rank has called.
  std::atomic<int64_t> entered{0};

 private:
  void Serve();
  void Answer(int connection);

  const int listener_;
  const std::string token_;
  const pid_t pid_;
  std::atomic<bool> stopped_{false};
  std::mutex mutex_;
  std::string verdict_;
  std::thread thread_;
};

inline constexpr size_t kMaxMessageBytes = 1 << 20;
std::vector<std::string> SplitFields(const std::string& message);

}  // namespace guard
