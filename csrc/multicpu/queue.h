#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "buffer.h"

namespace multicpu {

// A compiled program. The worker keeps the executable under `id` until this object is gone.
struct Program {
  ~Program();

  uint64_t id;
  std::string optimized_module;  // An HloModuleProtoWithConfig.
  std::vector<Shape> outputs;    // On each device.
  std::vector<size_t> donated;   // The arguments whose memory the outputs reuse.
  int64_t temporary_bytes;
};

// One execution of a program on one or several local devices.
struct Job {
  using Buffers = std::vector<std::vector<std::shared_ptr<Buffer>>>;  // By device, then position.

  std::shared_ptr<Program> program;
  std::vector<int> devices;
  Buffers arguments;
  Buffers outputs;
  Failure refusal;  // Set if the job must not run.
  std::shared_ptr<Event> done;
};

// What the worker has to do next.
struct Errands {
  std::shared_ptr<Job> job;
  std::vector<uint64_t> released_buffers;
  std::vector<uint64_t> released_programs;
};

// Passes jobs from torch_xla's threads, which must never wait for the GIL, to one Python
// worker, in order.
class Queue {
 public:
  // Called once, before any other use. The local devices share one queue, or have one each.
  static void Open(size_t count);
  static Queue& Of(int device);
  static void ReleaseProgram(uint64_t id);
  static void Finish(Job& job, Failure failure);
  // Later jobs fail at once.
  static void CloseAll();

  void Push(std::shared_ptr<Job> job);
  void ReleaseBuffer(uint64_t id, size_t bytes);
  // Holds the host back while it is far ahead of the device, so that uploads do not pile up.
  void WaitForRoom();

  // For the worker. Returns nothing once the queue is closed and empty.
  std::optional<Errands> Next();

 private:
  std::mutex mutex_;
  std::condition_variable has_errands_;
  std::condition_variable has_room_;
  std::deque<std::shared_ptr<Job>> jobs_;
  Errands released_;
  size_t released_bytes_ = 0;
  bool closed_ = false;
};

}  // namespace multicpu
