#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "link.h"

namespace guard {

// The ballot that stands for both. guard/agreement.py writes ballots and reads the outcome.
std::string MergeBallots(std::string_view left, std::string_view right);

// One rank's side of a group's small all-reduces, which take log2(ranks) steps over its links.
// One thread at a time may use it, but any thread may call `Waits` and `Release`.
class Agreement {
 public:
  // A borrowed socket, and what to do with it: "send", "take" in place of this rank's value,
  // "merge" with it, or "swap", which is to send and merge. guard/links.py works the steps out.
  using Steps = std::vector<std::pair<int, std::string>>;

  // What this rank has waited in the votes to which one other rank came last.
  struct Wait {
    double seconds = 0;
    int64_t votes = 0;
  };

  Agreement(int rank, int size, const Steps& steps);

  // Both begin an exchange. A vote merges all ranks' ballots, and a gathering joins their bytes, in
  // an order that differs by rank.
  void Vote(std::string_view ballot) { Begin(ballot, true); }
  void Gather(std::string_view bytes) { Begin(bytes, false); }
  // Goes on with the exchange, until a peer has been silent for `seconds` or a signal comes.
  Link::Progress Advance(double seconds);
  const std::string& result() const { return value_; }
  // Why the exchange is broken.
  const std::string& failure() const { return steps_[next_].link->failure(); }

  // One for each rank of the group.
  std::vector<Wait> Waits();
  int64_t messages_sent() const { return messages_sent_; }
  // Call it before the sockets are closed.
  void Release();

 private:
  struct Step {
    Link* link;
    bool sends, receives, replaces;
  };

  void Begin(std::string_view value, bool is_vote);
  void Open(const Step& step);
  void Absorb(const Step& step);

  const int32_t rank_;
  std::deque<Link> links_;
  std::vector<Step> steps_;
  int64_t messages_sent_ = 0;

  // The exchange that is under way.
  std::string value_;
  bool is_vote_ = false, is_open_ = false, peer_was_first_ = false;
  size_t next_ = 0;
  int32_t last_ = 0;  // Of the ranks whose values are in `value_`, the one that came last.
  std::chrono::steady_clock::time_point began_;

  std::mutex mutex_;
  std::vector<Wait> waits_;
};

}  // namespace guard
