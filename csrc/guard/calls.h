#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

namespace guard {

// Calls that several ranks make in one order: a group's collectives, or the messages from one rank
// to another.
struct Stream {
  std::string id, label;
  std::string pickled;  // Its item in a flight record's `pg_config`.
  std::atomic<int64_t> count{0};
};

// What stays the same when a call is repeated.
struct Kind {
  std::shared_ptr<Stream> stream;
  std::string text;
  std::string pickled;  // A dictionary with the constant part of a flight record's entry.
  bool is_message;
};

struct Call {
  std::shared_ptr<const Kind> kind;
  std::string site;
  int64_t number;  // Its place in the stream, or 0 if no other rank's call answers to it.
  std::chrono::system_clock::time_point time;
};

}  // namespace guard
