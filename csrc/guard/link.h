#pragma once

#include <atomic>
#include <string>
#include <string_view>

namespace guard {

// Trades messages with one peer over a borrowed socket that does not block. It sends and receives
// at once, since two long messages would otherwise block each other. Each message is its length
// (u32, little-endian) and its bytes. One thread at a time may use it.
class Link {
 public:
  enum class Progress { kDone, kNotYet, kBroken };

  explicit Link(int socket) : socket_(socket) {}

  void Post(std::string_view message);
  // Whether a message is here, without waiting for one.
  bool Poll();
  // Goes on until all is sent and, if one is `expected`, a message is here. A signal ends it early.
  Progress Advance(bool expected, double seconds);
  // Removes the message that has come.
  std::string Take();
  // Call it before the socket is closed, as its number may then be given to another.
  void Release() { socket_ = -1; }
  // Why the link is broken.
  const std::string& failure() const { return failure_; }

 private:
  bool HasMessage();
  void Send();
  void Receive();

  std::atomic<int> socket_;
  std::string inbox_, outbox_, failure_;
};

}  // namespace guard
