#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace guard {

// A beacon's numeric host, port and key. Each beacon has its own key, and each side shows only its
// half of that. So whoever takes over the port of a dead rank gains nothing from the calls to it.
using Contact = std::tuple<std::string, int, std::string>;
inline std::string CallersHalf(const std::string& key) { return key.substr(0, key.size() / 2); }
inline std::string BeaconsHalf(const std::string& key) { return key.substr(key.size() / 2); }

inline constexpr size_t kMaxMessageBytes = 1 << 20;
std::vector<std::string> SplitFields(const std::string& message);

struct Request {
  // To send the stack, to send `Activity::Report`, and to write the flight record.
  enum Wish { kStack = 1, kReport = 2, kSave = 4 };

  int wishes = 0;
  std::string verdict = "";   // Why the group failed.
  std::string farewell = "";  // Why the caller is about to leave.
};

struct Status {
  enum class State { kAlive, kGone, kSilent };

  State state = State::kSilent;
  int64_t entered = 0;
  bool waiting = false;
  std::string history;
  std::string verdict;
  std::string stack;
  std::string report;
};

// Asks these beacons how they are. Each gets `seconds` to answer. Needs no GIL.
std::vector<Status> Probe(const std::vector<Contact>& beacons, const Request& request,
                          double seconds);

}  // namespace guard
