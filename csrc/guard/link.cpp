#include "link.h"

#include <endian.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace guard {
namespace {

constexpr size_t kHeaderBytes = sizeof(uint32_t);
constexpr size_t kMaxLength = 1 << 28;
// A peer is usually this close behind, and waking from a sleep would take about as long again.
constexpr std::chrono::microseconds kSpin{300};

size_t Length(const std::string& inbox) {
  uint32_t length;
  std::memcpy(&length, inbox.data(), kHeaderBytes);
  return le32toh(length);
}

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

void Link::Post(std::string_view message) {
  uint32_t length = htole32(message.size());
  outbox_.append(reinterpret_cast<const char*>(&length), kHeaderBytes).append(message);
}

bool Link::HasMessage() {
  if (inbox_.size() < kHeaderBytes) return false;
  if (Length(inbox_) > kMaxLength) {
    failure_ = "a peer announced a message of " + std::to_string(Length(inbox_)) + " bytes";
  }
  return inbox_.size() >= kHeaderBytes + Length(inbox_);
}

void Link::Send() {
  ssize_t count = send(socket_, outbox_.data(), outbox_.size(), MSG_NOSIGNAL);
  if (count >= 0) {
    outbox_.erase(0, count);
  } else if (!WouldBlock()) {
    failure_ = std::strerror(errno);
  }
}

void Link::Receive() {
  char data[1 << 14];
  ssize_t count = recv(socket_, data, sizeof(data), 0);
  if (count > 0) {
    inbox_.append(data, count);
  } else if (count == 0) {
    failure_ = "a peer closed its connection";
  } else if (!WouldBlock()) {
    failure_ = std::strerror(errno);
  }
}

bool Link::Poll() {
  if (!HasMessage()) Receive();
  return HasMessage();
}

Link::Progress Link::Advance(bool expected, double seconds) {
  auto spin_until = std::chrono::steady_clock::now() + kSpin;
  while (true) {
    if (!outbox_.empty()) Send();
    bool missing = expected && !HasMessage();
    if (!failure_.empty()) return Progress::kBroken;
    if (!missing && outbox_.empty()) return Progress::kDone;
    if (missing && std::chrono::steady_clock::now() < spin_until) {
      Receive();
      if (!HasMessage()) sched_yield();
      continue;
    }
    pollfd wanted{socket_, static_cast<short>(POLLIN * missing | POLLOUT * !outbox_.empty()), 0};
    if (poll(&wanted, 1, std::ceil(seconds * 1000)) <= 0) return Progress::kNotYet;
    if (missing) Receive();
  }
}

std::string Link::Take() {
  std::string message = inbox_.substr(kHeaderBytes, Length(inbox_));
  inbox_.erase(0, kHeaderBytes + message.size());
  return message;
}

}  // namespace guard
