#include "queue.h"

#include <chrono>
#include <utility>

#include "gil.h"

namespace multicpu {
namespace {

// The same limit as XLA's own clients put on computations in flight.
constexpr size_t kMaxQueuedJobs = 32;
// Releases travel with the next job. They wake the worker only when this much is waiting.
constexpr size_t kWakeAtBytes = 32 << 20;
constexpr size_t kWakeAtCount = 4096;

// Never freed: torch_xla drops buffers from static destructors.
auto& queues = *new std::deque<Queue>;

}  // namespace

Program::~Program() { Queue::ReleaseProgram(id); }

void Queue::Open(size_t count) { queues.resize(count); }

Queue& Queue::Of(int device) { return queues[queues.size() == 1 ? 0 : device]; }

void Queue::Push(std::shared_ptr<Job> job) {
  std::unique_lock lock(mutex_);
  // Only a short pause: the GIL's holder may be waiting for this thread.
  has_room_.wait_for(lock, std::chrono::milliseconds(50),
                     [this] { return jobs_.size() < kMaxQueuedJobs; });
  if (closed_) {
    lock.unlock();
    Finish(*job, "MULTICPU has shut down because the process is exiting.");
    return;
  }
  jobs_.push_back(std::move(job));
  lock.unlock();
  has_errands_.notify_one();
}

void Queue::ReleaseBuffer(uint64_t id, size_t bytes) {
  std::lock_guard lock(mutex_);
  released_.released_buffers.push_back(id);
  released_bytes_ += bytes;
  if (released_bytes_ >= kWakeAtBytes || released_.released_buffers.size() >= kWakeAtCount) {
    has_errands_.notify_one();
  }
}

void Queue::ReleaseProgram(uint64_t id) {
  for (Queue& queue : queues) {
    std::lock_guard lock(queue.mutex_);
    queue.released_.released_programs.push_back(id);
  }
}

void Queue::WaitForRoom() {
  auto has_room = [this] { return jobs_.size() < kMaxQueuedJobs; };
  if (std::lock_guard lock(mutex_); has_room()) return;
  WithoutGil released;
  std::unique_lock lock(mutex_);
  has_room_.wait(lock, has_room);
}

std::optional<Errands> Queue::Next() {
  std::unique_lock lock(mutex_);
  has_errands_.wait(lock, [this] {
    return closed_ || !jobs_.empty() || released_bytes_ >= kWakeAtBytes ||
           released_.released_buffers.size() >= kWakeAtCount;
  });
  if (closed_ && jobs_.empty()) return std::nullopt;
  Errands errands = std::exchange(released_, {});
  released_bytes_ = 0;
  if (jobs_.empty()) return errands;
  errands.job = std::move(jobs_.front());
  jobs_.pop_front();
  lock.unlock();
  has_room_.notify_all();

  Job& job = *errands.job;
  for (const auto& arguments : job.arguments) {
    // Jobs run in order, so every argument is ready by now.
    for (const auto& argument : arguments) {
      if (!job.refusal) job.refusal = argument->ready->Await();
    }
  }
  for (const auto& outputs : job.outputs) {
    for (const auto& output : outputs) output->Allocate();
  }
  return errands;
}

void Queue::Finish(Job& job, Failure failure) {
  job.arguments.clear();
  job.outputs.clear();
  job.done->Complete(std::move(failure));
}

void Queue::CloseAll() {
  for (Queue& queue : queues) {
    std::lock_guard lock(queue.mutex_);
    queue.closed_ = true;
    queue.has_errands_.notify_one();
  }
}

}  // namespace multicpu
