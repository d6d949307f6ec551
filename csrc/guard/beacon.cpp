#include "beacon.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <list>

namespace guard {
namespace {

using Clock = std::chrono::steady_clock;

// Past this many callers that have not shown the key, the one that came first is dropped.
constexpr int kMaxStrangers = 128;
constexpr int kPatienceSeconds = 5;
constexpr char kRefusal[] = "unknown group";

// Takes as long wherever the two differ.
bool StartsWith(const std::string& request, const std::string& secret) {
  if (request.size() < secret.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < secret.size(); ++i) difference |= request[i] ^ secret[i];
  return difference == 0;
}

// One connection to a beacon. One that is idle, or froze halfway, holds up no other.
struct Caller {
  explicit Caller(int fd) : fd(fd) {}
  Caller(const Caller&) = delete;
  ~Caller() { close(fd); }

  short Awaited() const { return reply.empty() ? POLLIN : POLLOUT; }

  // Whether it is time to answer: the whole request is here, or it starts with a wrong secret.
  bool Receive(const std::string& secret) {
    char chunk[4096];
    ssize_t count;
    while ((count = recv(fd, chunk, sizeof(chunk), 0)) > 0 && request.size() < kMaxMessageBytes) {
      request.append(chunk, count);
      trusted = StartsWith(request, secret);
      if (!trusted && request.size() >= secret.size()) return true;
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
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(kPatienceSeconds);
  std::string request, reply;
  bool trusted = false, done = false;
};

}  // namespace

Beacon::Beacon(int listener, std::string key, std::shared_ptr<Activity> activity,
               std::shared_ptr<Stream> group)
    : listener_(listener),
      key_(std::move(key)),
      activity_(std::move(activity)),
      group_(std::move(group)),
      pid_(getpid()),
      thread_([this] { Serve(); }) {
  // A caller then arrives along with its key, so no crowd of strangers can push it out.
  setsockopt(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &kPatienceSeconds, sizeof(int));
  activity_->Join(group_.get());
}

void Beacon::Stop() {
  if (stopped_.exchange(true)) return;
  if (getpid() != pid_) {
    new std::thread(std::move(thread_));  // A forked child has no such thread to join.
    return;
  }
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  activity_->Leave(group_.get());
}

int64_t Beacon::Begin(std::shared_ptr<Kind> kind, std::string site, bool collective) {
  int64_t number = collective || kind->is_message ? ++kind->stream->count : 0;
  if (!failed_ && !stopped_) {  // A late call must not hide that this rank was missing.
    activity_->Record({std::move(kind), std::move(site), number, std::chrono::system_clock::now()});
  }
  return collective ? number : 0;
}

void Beacon::Withdraw(int64_t number) {
  --group_->count;
  activity_->Withdraw(group_.get(), number);
}

void Beacon::SetVerdict(const std::string& verdict) {
  if (verdict.empty() || !Verdict().empty()) return;
  failed_ = true;
  activity_->Save();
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
  const std::string secret = CallersHalf(key_);
  auto serve = [&](Caller& caller) {
    if (caller.reply.empty() && caller.Receive(secret)) {
      caller.reply = caller.trusted ? Answer(caller.request) : kRefusal;
    }
    if (!caller.reply.empty()) caller.Send();
  };
  auto is_stranger = [](const Caller& caller) { return !caller.trusted; };
  std::list<Caller> callers;
  while (!stopped_) {
    callers.remove_if([](const Caller& c) { return c.done || Clock::now() > c.deadline; });
    if (std::count_if(callers.begin(), callers.end(), is_stranger) > kMaxStrangers) {
      callers.erase(std::find_if(callers.begin(), callers.end(), is_stranger));
    }
    std::vector<pollfd> polled{{listener_, POLLIN, 0}};
    for (const Caller& caller : callers) polled.push_back({caller.fd, caller.Awaited(), 0});
    poll(polled.data(), polled.size(), callers.empty() ? -1 : 200);
    auto event = polled.begin() + 1;
    for (Caller& caller : callers) {
      if ((event++)->revents) serve(caller);
    }
    if (!polled[0].revents) continue;
    if (int fd = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); fd >= 0) {
      serve(callers.emplace_back(fd));
    } else if (!stopped_) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));  // Say, out of descriptors.
    }
  }
}

std::string Beacon::Answer(const std::string& request) {
  std::vector<std::string> fields = SplitFields(request);
  if (fields.size() != 4) return kRefusal;
  SetVerdict(fields[1]);
  if (!fields[2].empty()) {
    std::lock_guard lock(mutex_);
    farewells_.push_back(fields[2]);
  }
  int wishes = std::atoi(fields[3].c_str());
  Activity& activity = *activity_;
  if (wishes & Request::kSave) activity.Save();
  return BeaconsHalf(key_) + '\0' + std::to_string(group_->count) + '\0' +
         std::to_string(activity.waiting) + '\0' + activity.History() + '\0' + Verdict() + '\0' +
         (wishes & Request::kStack ? activity.Stack() : "") + '\0' +
         (wishes & Request::kReport ? activity.Report() : "");
}

}  // namespace guard
