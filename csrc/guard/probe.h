#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace guard {

// A numeric host and a port.
using Address = std::pair<std::string, int>;

struct Status {
  enum class State { kAlive, kGone, kSilent };

  State state = State::kSilent;
  int64_t entered = 0;
  bool waiting = false;
  std::string history;
  std::string verdict;
  std::string stack;
};

// Asks these beacons how they are, and hands them `verdict` and `farewell`. Each gets `seconds`
// to answer. Needs no GIL.
std::vector<Status> Probe(const std::vector<Address>& beacons, const std::string& token,
                          const std::string& verdict, const std::string& farewell, double seconds);

}  // namespace guard
