#include "beacon.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <list>

namespace guard {
namespace {

using Clock = std::chrono::steady_clock;

// Past this many, the caller that has been there longest is dropped.
constexpr size_t kMaxCallers = 128;

// One connection to a beacon. One that is idle, or froze halfway, holds up no other.
struct Caller {
  explicit Caller(int fd) : fd(fd) {}
  Caller(const Caller&) = delete;
  ~Caller() { close(fd); }

  short Awaited() const { return reply.empty() ? POLLIN : POLLOUT; }

  // Whether the whole request is here.
  bool Receive() {
    char chunk[4096];
    ssize_t count;
    while ((count = recv(fd, chunk, sizeof(chunk), 0)) > 0 && request.size() < kMaxMessageBytes) {
      request.append(chunk, count);
    }
    done = count > 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
    return count == 0;
  }

  void Send() {
    ssize_t count = send(fd, reply.data(), reply.size(), MSG_NOSIGNAL);
    if (count >= 0) reply.erase(0, count);
    done = count < 0 ? errno != EAGAIN && errno != EINTR : reply.empty();
  }

  const int fd;
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  std::string request, reply;
  bool done = false;
};

}  // namespace

std::vector<std::string> SplitFields(const std::string& message) {
  std::vector<std::string> fields(1);
  for (char c : message) {
    if (c == '\0') {
      fields.emplace_back();
    } else {
      fields.back() += c;
    }
  }
  return fields;
}

void Activity::Record(std::string call) {
  std::lock_guard lock(mutex_);
  calls_[recorded_++ % kKept] = std::move(call);
}

std::string Activity::History() {
  std::lock_guard lock(mutex_);
  std::string history;
  for (size_t i = recorded_ > kKept ? recorded_ - kKept : 0; i < recorded_; ++i) {
    history += calls_[i % kKept] + "\n";
  }
  return history;
}

bool Activity::StackIsWanted() {
  std::lock_guard lock(mutex_);
  return std::chrono::steady_clock::now() < wanted_until_;
}

void Activity::ShowStack(std::string stack) {
  std::lock_guard lock(mutex_);
  stack_ = std::move(stack);
  fresh_until_ = std::chrono::steady_clock::now() + std::chrono::seconds(2);
}

std::string Activity::Stack() {
  std::lock_guard lock(mutex_);
  auto now = std::chrono::steady_clock::now();
  wanted_until_ = now + std::chrono::seconds(4);
  return now < fresh_until_ ? stack_ : "";
}

Beacon::Beacon(int listener, std::string token, std::shared_ptr<Activity> activity)
    : listener_(listener),
      token_(std::move(token)),
      activity_(std::move(activity)),
      pid_(getpid()),
      thread_([this] { Serve(); }) {}

void Beacon::Stop() {
  if (stopped_.exchange(true)) return;
  if (getpid() != pid_) {
    new std::thread(std::move(thread_));  // A forked child has no such thread to join.
    return;
  }
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
}

void Beacon::SetVerdict(const std::string& verdict) {
  std::lock_guard lock(mutex_);
  if (verdict_.empty()) verdict_ = verdict;
}

std::string Beacon::Verdict() {
  std::lock_guard lock(mutex_);
  return verdict_;
}

std::vector<std::string> Beacon::Farewells() {
  std::lock_guard lock(mutex_);
  return farewells_;
}

void Beacon::Serve() {
  std::list<Caller> callers;
  while (!stopped_) {
    std::vector<pollfd> polled{{listener_, POLLIN, 0}};
    for (const Caller& caller : callers) polled.push_back({caller.fd, caller.Awaited(), 0});
    poll(polled.data(), polled.size(), callers.empty() ? -1 : 200);
    auto event = polled.begin() + 1;
    for (Caller& caller : callers) {
      if (!(event++)->revents) continue;
      if (caller.reply.empty() && caller.Receive()) caller.reply = Answer(caller.request);
      if (!caller.reply.empty()) caller.Send();
    }
    callers.remove_if([](const Caller& c) { return c.done || Clock::now() > c.deadline; });
    if (!polled[0].revents) continue;
    if (int fd = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); fd >= 0) {
      callers.emplace_back(fd);
      if (callers.size() > kMaxCallers) callers.pop_front();
    } else if (!stopped_) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));  // Say, out of descriptors.
    }
  }
}

std::string Beacon::Answer(const std::string& request) {
  std::vector<std::string> fields = SplitFields(request);
  std::string reply = "unknown group";
  if (fields.size() == 3 && fields[0] == token_) {
    SetVerdict(fields[1]);
    if (!fields[2].empty()) {
      std::lock_guard lock(mutex_);
      farewells_.push_back(fields[2]);
    }
    Activity& activity = *activity_;
    reply = token_ + '\0' + std::to_string(entered) + '\0' + std::to_string(activity.waiting) +
            '\0' + activity.History() + '\0' + Verdict() + '\0' + activity.Stack();
  }
  return reply;
}

}  // namespace guard
