#include "agreement.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace guard {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

struct __attribute__((packed)) Ballot {
  char digest[16];  // Zeros if the ranks make different calls.
  int64_t narrowest, width;
  uint32_t flags;
  int64_t form, pending;
  uint64_t balance;
};
constexpr int64_t kDifferent = -1;

}  // namespace

std::string MergeBallots(std::string_view left, std::string_view right) {
  Ballot a{}, b{};  // One of another size counts as a dissent.
  if (left.size() == sizeof(a)) std::memcpy(&a, left.data(), sizeof(a));
  if (right.size() == sizeof(b)) std::memcpy(&b, right.data(), sizeof(b));
  if (std::memcmp(a.digest, b.digest, sizeof(a.digest))) std::memset(a.digest, 0, sizeof(a.digest));
  if (b.narrowest < a.narrowest) a.narrowest = b.narrowest;
  if (b.width > a.width) a.width = b.width;
  if (a.form != b.form) a.form = kDifferent;
  if (a.pending != b.pending) a.pending = kDifferent;
  a.flags |= b.flags;
  a.balance ^= b.balance;
  return {reinterpret_cast<const char*>(&a), sizeof(a)};
}

Agreement::Agreement(int rank, int size, const Steps& steps) : rank_(rank), waits_(size) {
  std::map<int, Link*> by_socket;
  for (const auto& [socket, action] : steps) {
    Link*& link = by_socket[socket];
    if (!link) link = &links_.emplace_back(socket);
    steps_.push_back(
        {link, action == "send" || action == "swap", action != "send", action == "take"});
  }
}

void Agreement::Begin(std::string_view value, bool is_vote) {
  value_ = value;
  is_vote_ = is_vote;
  is_open_ = false;
  next_ = 0;
  last_ = rank_;
  began_ = std::chrono::steady_clock::now();
}

// A message is the value, followed by `last_`.
void Agreement::Open(const Step& step) {
  // No clocks are compared. If the peer's message is here already, all ranks that it speaks for
  // came before the last of those that this rank speaks for.
  peer_was_first_ = step.receives && step.link->Poll();
  if (step.sends) {
    step.link->Post(value_ + std::string(reinterpret_cast<const char*>(&last_), sizeof(last_)));
    ++messages_sent_;
  }
  is_open_ = true;
}

void Agreement::Absorb(const Step& step) {
  std::string theirs = step.link->Take();
  size_t length = theirs.size() - std::min(theirs.size(), sizeof(last_));
  if (!peer_was_first_) theirs.copy(reinterpret_cast<char*>(&last_), sizeof(last_), length);
  theirs.resize(length);
  value_ = step.replaces ? theirs : is_vote_ ? MergeBallots(value_, theirs) : value_ + theirs;
}

Link::Progress Agreement::Advance(double seconds) {
  for (; next_ < steps_.size(); ++next_, is_open_ = false) {
    const Step& step = steps_[next_];
    if (!is_open_) Open(step);
    Link::Progress progress = step.link->Advance(step.receives, seconds);
    if (progress != Link::Progress::kDone) return progress;
    if (step.receives) Absorb(step);
  }
  if (is_vote_ && last_ != rank_ && static_cast<size_t>(last_) < waits_.size()) {
    std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began_;
    std::lock_guard lock(mutex_);
    waits_[last_].seconds += waited.count();
    waits_[last_].votes += 1;
  }
  is_vote_ = false;  // So that a vote counts once.
  return Link::Progress::kDone;
}

std::vector<Agreement::Wait> Agreement::Waits() {
  std::lock_guard lock(mutex_);
  return waits_;
}

void Agreement::Release() {
  for (Link& link : links_) link.Release();
}

}  // namespace guard
