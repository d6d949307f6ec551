#include "activity.h"

#include <algorithm>
#include <thread>

#include "flight.h"

namespace guard {
namespace {

using namespace std::chrono_literals;

constexpr size_t kHistory = 4;

// Python has already escaped the characters that cannot be printed.
std::string Quoted(const std::string& text) {
  std::string out = "\"";
  for (char c : text) out.append(c == '"' || c == '\\', '\\') += c;
  return out + '"';
}

template <typename Time>
std::string SecondsSince(Time time) {
  return std::to_string((Time::clock::now() - time) / 1ms) + "e-3";  // The same in any locale.
}

}  // namespace

void Activity::Start(std::shared_ptr<Stream> world, std::vector<Contact> beacons, size_t limit,
                     std::string path) {
  std::lock_guard lock(mutex_);
  world_ = std::move(world);
  beacons_ = std::move(beacons);
  limit_ = limit;
  path_ = std::move(path);
  calls_.clear();
  recorded_ = 0;
  saving_ = {};
}

void Activity::Join(const Stream* group) {
  std::lock_guard lock(mutex_);
  groups_.insert(group);
}

void Activity::Leave(const Stream* group) {
  std::lock_guard lock(mutex_);
  groups_.erase(group);
}

void Activity::Record(Call call) {
  std::lock_guard lock(mutex_);
  calls_.push_back(std::move(call));
  if (calls_.size() > std::max(limit_, kHistory)) calls_.pop_front();
  ++recorded_;
}

void Activity::Withdraw(const Stream* group, int64_t number) {
  std::lock_guard lock(mutex_);
  for (Call& call : calls_) {
    if (call.kind->stream.get() != group || call.number < number) continue;
    call.number = call.number == number ? 0 : call.number - 1;
  }
}

std::string Activity::History() {
  std::lock_guard lock(mutex_);
  std::string history;
  for (auto call = calls_.end() - std::min(kHistory, calls_.size()); call != calls_.end(); ++call) {
    const Kind& kind = *call->kind;
    if (call->number && !kind.is_message) {
      history += kind.stream->label + "#" + std::to_string(call->number) + " ";
    }
    history += kind.text + " at " + call->site + "\n";
  }
  return history;
}

void Activity::Save() try {
  std::unique_lock lock(mutex_);
  if (path_.empty()) return;
  if (!saving_.valid() || saved_ != recorded_) {
    std::packaged_task<bool(const std::string&, const std::string&)> task(WritePrivately);
    std::future<bool> saving = task.get_future();
    std::string record = FlightRecord(calls_, limit_, recorded_ <= limit_, world_.get());
    std::thread(std::move(task), path_, std::move(record)).detach();
    saving_ = saving.share();
    saved_ = recorded_;
  }
  std::shared_future<bool> saving = saving_;
  lock.unlock();
  saving.wait_for(500ms);
} catch (const std::exception&) {
  // Out of memory or threads. The failure that led here must still be reported.
}

std::string Activity::Saved() {
  std::lock_guard lock(mutex_);
  if (!saving_.valid()) return "";
  return saving_.wait_for(0s) != std::future_status::ready || saving_.get() ? path_ : "";
}

std::vector<Contact> Activity::Beacons() {
  std::lock_guard lock(mutex_);
  return beacons_;
}

void Activity::Publish(std::string json) {
  std::lock_guard lock(mutex_);
  published_ = std::move(json);
  published_at_ = Clock::now();
}

std::string Activity::Report() {
  std::lock_guard lock(mutex_);
  std::string last = "null", entered;
  if (!calls_.empty()) {
    const Call& call = calls_.back();
    last = "{\"text\":" + Quoted(call.kind->text) + ",\"site\":" + Quoted(call.site) +
           ",\"group\":" + Quoted(call.kind->stream->label) +
           ",\"number\":" + std::to_string(call.kind->is_message ? 0 : call.number) +
           ",\"seconds\":" + SecondsSince(call.time) + "}";
  }
  for (const Stream* group : groups_) {
    entered +=
        (entered.empty() ? "" : ",") + Quoted(group->id) + ":" + std::to_string(group->count);
  }
  return "{\"call\":" + last + ",\"entered\":{" + entered + "},\"python\":" + published_ +
         ",\"python_age\":" + SecondsSince(published_at_) + "}";
}

bool Activity::StackIsWanted() {
  std::lock_guard lock(mutex_);
  return Clock::now() < wanted_until_;
}

void Activity::ShowStack(std::string stack) {
  std::lock_guard lock(mutex_);
  stack_ = std::move(stack);
  fresh_until_ = Clock::now() + 2s;
}

std::string Activity::Stack() {
  std::lock_guard lock(mutex_);
  wanted_until_ = Clock::now() + 4s;
  return Clock::now() < fresh_until_ ? stack_ : "";
}

}  // namespace guard
