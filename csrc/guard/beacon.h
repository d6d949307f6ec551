#pragma once

#include <thread>

#include "activity.h"

namespace guard {

// Answers the other ranks of one group, and `xlax status`, from its own thread, even while Python
// is stuck. So a rank that does not answer is frozen or cut off, and one that refuses the
// connection is gone.
//
// A request is the first half of the beacon's key, and a `Request`'s verdict, farewell and wishes.
// A reply is the second half, the count of the group's collectives, `waiting`, the history, the
// verdict, the stack and the report. NUL separates fields.
class Beacon {
 public:
  // Borrows a listening socket.
  Beacon(int listener, std::string key, std::shared_ptr<Activity> activity,
         std::shared_ptr<Stream> group);
  ~Beacon() { Stop(); }

  void Stop();
  // Notes a call of this rank's. Gives a collective's number, and else 0.
  int64_t Begin(std::shared_ptr<Kind> kind, std::string site, bool collective);
  // Takes back a collective that no other rank has made.
  void Withdraw(int64_t number);
  // Only the first verdict is kept. The flight record is written before anyone can see it.
  void SetVerdict(const std::string& verdict);
  std::string Verdict();
  std::vector<std::string> Farewells();

 private:
  void Serve();
  std::string Answer(const std::string& request);

  const int listener_;
  const std::string key_;
  const std::shared_ptr<Activity> activity_;
  const std::shared_ptr<Stream> group_;
  const pid_t pid_;
  std::atomic<bool> stopped_{false}, failed_{false};
  std::mutex mutex_;
  std::string verdict_;
  std::vector<std::string> farewells_;
  std::thread thread_;
};

}  // namespace guard
