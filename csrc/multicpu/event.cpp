#include "event.h"

#include "gil.h"

namespace multicpu {

std::shared_ptr<Event> Event::Completed(Failure failure) {
  auto event = std::make_shared<Event>();
  event->Complete(std::move(failure));
  return event;
}

void Event::Complete(Failure failure) {
  std::vector<std::function<void(const Failure&)>> callbacks;
  {
    std::lock_guard lock(mutex_);
    ready_ = true;
    failure_ = std::move(failure);
    callbacks.swap(callbacks_);
  }
  completed_.notify_all();
  for (auto& callback : callbacks) callback(failure_);
}

bool Event::IsReady() {
  std::lock_guard lock(mutex_);
  return ready_;
}

Failure Event::Await() {
  if (!IsReady()) {
    WithoutGil released;
    std::unique_lock lock(mutex_);
    completed_.wait(lock, [this] { return ready_; });
  }
  return failure_;
}

void Event::OnReady(std::function<void(const Failure&)> callback) {
  {
    std::lock_guard lock(mutex_);
    if (!ready_) {
      callbacks_.push_back(std::move(callback));
      return;
    }
  }
  callback(failure_);
}

}  // namespace multicpu
