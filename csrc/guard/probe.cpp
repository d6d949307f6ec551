#include "probe.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <list>

namespace guard {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxOpenSockets = 128;

// One request and its reply, over a non-blocking socket.
class Query {
 public:
  Query(const Contact& contact, const std::string& body, Clock::time_point deadline, Status& status)
      : deadline(deadline),
        request_(CallersHalf(std::get<2>(contact)) + body),
        proof_(BeaconsHalf(std::get<2>(contact))),
        status_(status) {
    const auto& [host, port, key] = contact;
    addrinfo hints{}, *found = nullptr;
    hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
    hints.ai_socktype = SOCK_STREAM;
    if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
      done = true;
      return;
    }
    fd = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connect(fd, found->ai_addr, found->ai_addrlen) != 0) OnError();
    freeaddrinfo(found);
  }
  ~Query() {
    if (fd >= 0) close(fd);
  }
  Query(const Query&) = delete;

  short Awaited() const { return sent_ < request_.size() ? POLLOUT : POLLIN; }

  void Advance() {
    if (sent_ < request_.size()) {
      ssize_t count = send(fd, request_.data() + sent_, request_.size() - sent_, MSG_NOSIGNAL);
      if (count < 0) return OnError();
      if ((sent_ += count) == request_.size()) shutdown(fd, SHUT_WR);
      return;
    }
    char chunk[4096];
    ssize_t count = recv(fd, chunk, sizeof(chunk), 0);
    if (count < 0) return OnError();
    reply_.append(chunk, count);
    if (count > 0 && reply_.size() < 2 * kMaxMessageBytes) return;
    done = true;
    std::vector<std::string> fields = SplitFields(reply_);
    if (fields.size() == 7 && fields[0] == proof_) {
      status_ = {Status::State::kAlive,
                 std::atoll(fields[1].c_str()),
                 fields[2] != "0",
                 fields[3],
                 fields[4],
                 fields[5],
                 fields[6]};
    } else if (!reply_.empty() && fields[0] != proof_) {
      status_.state = Status::State::kGone;  // Something else has its port now.
    }
  }

  const Clock::time_point deadline;
  int fd = -1;
  bool done = false;

 private:
  void OnError() {
    if (errno == EINPROGRESS || errno == EAGAIN || errno == EINTR) return;
    if (errno == ECONNREFUSED) status_.state = Status::State::kGone;
    done = true;
  }

  const std::string request_, proof_;
  Status& status_;
  size_t sent_ = 0;
  std::string reply_;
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

std::vector<Status> Probe(const std::vector<Contact>& beacons, const Request& request,
                          double seconds) {
  const std::string body =
      '\0' + request.verdict + '\0' + request.farewell + '\0' + std::to_string(request.wishes);
  const auto patience =
      std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  std::vector<Status> statuses(beacons.size());
  std::list<Query> open;
  for (size_t next = 0; next < beacons.size() || !open.empty();) {
    for (; next < beacons.size() && open.size() < kMaxOpenSockets; ++next) {
      open.emplace_back(beacons[next], body, Clock::now() + patience, statuses[next]);
    }
    open.remove_if([](Query& query) { return query.done || Clock::now() > query.deadline; });
    if (open.empty()) continue;
    std::vector<pollfd> polled;
    for (Query& query : open) polled.push_back({query.fd, query.Awaited(), 0});
    poll(polled.data(), polled.size(), 50);
    auto event = polled.begin();
    for (Query& query : open) {
      if ((event++)->revents) query.Advance();
    }
  }
  return statuses;
}

}  // namespace guard
