#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace multicpu {

// Empty on success, else what went wrong.
using Failure = std::optional<std::string>;

// Something that completes once. Any thread may use it; callbacks run on the completing thread.
class Event {
 public:
  static std::shared_ptr<Event> Completed(Failure failure = {});

  void Complete(Failure failure = {});
  bool IsReady();
  // Lets go of the GIL while it waits.
  Failure Await();
  void OnReady(std::function<void(const Failure&)> callback);

 private:
  std::mutex mutex_;
  std::condition_variable completed_;
  bool ready_ = false;
  Failure failure_;
  std::vector<std::function<void(const Failure&)>> callbacks_;
};

}  // namespace multicpu
