#include "beacon.h"

#include <sys/socket.h>
#include <unistd.h>

#include <chrono>

namespace guard {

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

Activity& Activity::Get() {
  // Never freed: the watchdog may read it while the process exits.
  static auto* activity = new Activity;
  return *activity;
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

Beacon::Beacon(int listener, std::string token)
    : listener_(listener), token_(std::move(token)), pid_(getpid()), thread_([this] { Serve(); }) {}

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
  while (!stopped_) {
    int connection = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
    if (connection >= 0) {
      Answer(connection);
      close(connection);
    } else if (!stopped_) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));  // Say, out of descriptors.
    }
  }
}

void Beacon::Answer(int connection) {
  // A caller that froze halfway must not make this rank look frozen too.
  timeval patience{0, 200'000};
  setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
  setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  std::string request;
  char chunk[4096];
  for (ssize_t got; (got = recv(connection, chunk, sizeof(chunk), 0)) != 0;) {
    if (got < 0 || request.size() > kMaxMessageBytes) return;
    request.append(chunk, got);
  }
  std::vector<std::string> fields = SplitFields(request);
  std::string reply = "unknown group";
  if (fields.size() == 3 && fields[0] == token_) {
    SetVerdict(fields[1]);
    if (!fields[2].empty()) {
      std::lock_guard lock(mutex_);
      farewells_.push_back(fields[2]);
    }
    Activity& activity = Activity::Get();
    reply = token_ + '\0' + std::to_string(entered) + '\0' + std::to_string(activity.waiting) +
            '\0' + activity.History() + '\0' + Verdict() + '\0' + activity.Stack();
  }
  send(connection, reply.data(), reply.size(), MSG_NOSIGNAL);
}

}  // namespace guard
