#pragma once

#include <deque>
#include <future>
#include <mutex>
#include <set>
#include <vector>

#include "calls.h"
#include "probe.h"

namespace guard {

// What one rank is doing, across all of its groups. Any thread may use it, with no GIL.
class Activity {
 public:
  // Begins a job, whose widest group has the stream `world` and these beacons. A flight record of
  // `limit` calls goes to `path`, unless that is empty.
  void Start(std::shared_ptr<Stream> world, std::vector<Contact> beacons, size_t limit,
             std::string path);
  void Join(const Stream* group);
  void Leave(const Stream* group);

  void Record(Call call);
  // The group's other ranks never made its call `number`, so the later ones move up.
  void Withdraw(const Stream* group, int64_t number);
  // The last few calls, oldest first, one a line.
  std::string History();

  // Writes the flight record, if it has changed. A disk that hangs holds it up only briefly.
  void Save();
  // The file that it went to, or nothing.
  std::string Saved();
  std::vector<Contact> Beacons();

  // Takes the JSON of what only Python knows.
  void Publish(std::string json);
  // That and its age, the last call, and the count of each open group's collectives, as JSON.
  std::string Report();

  // Only Python can read its stack. It does so while `StackIsWanted`, that is, for a while after a
  // call of `Stack`, which gives nothing if Python has been stuck since.
  bool StackIsWanted();
  void ShowStack(std::string stack);
  std::string Stack();

  // How many threads are waiting for other ranks.
  std::atomic<int> waiting{0};

 private:
  using Clock = std::chrono::steady_clock;

  std::mutex mutex_;
  std::shared_ptr<Stream> world_;
  std::vector<Contact> beacons_;
  std::set<const Stream*> groups_;
  std::deque<Call> calls_;
  size_t limit_ = 0, recorded_ = 0, saved_ = 0;
  std::string path_;
  std::shared_future<bool> saving_;
  std::string published_ = "{}", stack_;
  Clock::time_point published_at_ = Clock::now(), wanted_until_, fresh_until_;
};

}  // namespace guard
