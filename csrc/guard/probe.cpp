#include "probe.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <list>

#include "beacon.h"

namespace guard {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxOpenSockets = 128;

// One request and its reply, over a non-blocking socket.
class Query {
 public:
  Query(const Address& address, const std::string& request, Clock::time_point deadline,
        Status& status)
      : deadline(deadline), request_(request), status_(status) {
    addrinfo hints{}, *found = nullptr;
    hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
    hints.ai_socktype = SOCK_STREAM;
    std::string port = std::to_string(address.second);
    if (getaddrinfo(address.first.c_str(), port.c_str(), &hints, &found) != 0) {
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

  void Advance(const std::string& token) {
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
    if (fields.size() == 6 && fields[0] == token) {
      status_ = {Status::State::kAlive,
                 std::atoll(fields[1].c_str()),
                 fields[2] != "0",
                 fields[3],
                 fields[4],
                 fields[5]};
    } else if (!reply_.empty() && fields[0] != token) {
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

  const std::string& request_;
  Status& status_;
  size_t sent_ = 0;
  std::string reply_;
};

}  // namespace

std::vector<Status> Probe(const std::vector<Address>& beacons, const std::string& token,
                          const std::string& verdict, const std::string& farewell, double seconds) {
  const std::string request = token + '\0' + verdict + '\0' + farewell;
  const auto patience =
      std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  std::vector<Status> statuses(beacons.size());
  std::list<Query> open;
  for (size_t next = 0; next < beacons.size() || !open.empty();) {
    for (; next < beacons.size() && open.size() < kMaxOpenSockets; ++next) {
      open.emplace_back(beacons[next], request, Clock::now() + patience, statuses[next]);
    }
    open.remove_if([](Query& query) { return query.done || Clock::now() > query.deadline; });
    if (open.empty()) continue;
    std::vector<pollfd> polled;
    for (Query& query : open) polled.push_back({query.fd, query.Awaited(), 0});
    poll(polled.data(), polled.size(), 50);
    auto event = polled.begin();
    for (Query& query : open) {
      if ((event++)->revents) query.Advance(token);
    }
  }
  return statuses;
}

}  // namespace guard
