// The parts of torch::lazy that we read, as torch 2.8 and 2.9 lay them out.
//
// With these copies, one build serves both versions and needs no torch to compile. Fields that we
// skip are padding. test/device/test_layouts.py compares each offset with torch's own headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace lazy {

struct Hash {
  uint64_t low, high;
};

struct OpKind {
  uint32_t symbol;
};

struct Node {
  void* vtable;
  OpKind op;
};

struct Output {
  const Node* node;
  size_t index;
};

struct Value {
  std::shared_ptr<Node> node;
  size_t index;
};

struct Device {
  std::shared_ptr<void> type;
  int64_t ordinal;
};

// A launch donates a buffer if it gives the tensor with this id a new value.
struct BufferInfo {
  void* vtable;
  int64_t tensor_id;
};

struct Buffer {
  bool HasValue() const { return reinterpret_cast<bool (**)(const Buffer*)>(vtable)[4](this); }

  void* vtable;
  Device device;
  char shape[80];
  std::shared_ptr<BufferInfo> info;
};

struct TensorData {
  void* vtable;
  std::shared_ptr<Buffer> handle;
  Value ir_value;
  char host_copy[16];
  Device device;
};

struct DeviceContext {
  std::mutex lock;
  std::map<int64_t, std::weak_ptr<TensorData>> tensors;
};

// What torch_xla is about to launch, or to compute the key of.
struct Collection {
  bool stores_results;  // force_ltc_data: the tensors give up their graphs for the results.
  bool may_donate;      // sync_ltc_data: counts only together with the above.
  std::vector<size_t> indices;
  Hash hash;
  char locks[24];
  Device device;
};

struct PostOrder {
  std::vector<const Node*> nodes;
  std::unordered_map<const Node*, int> emission_map;
  std::vector<std::shared_ptr<Buffer>> parameters;
  std::vector<size_t> parameter_sequence;  // It goes into the graph's key, and nowhere else.
};

struct MultiWait {
  char fields[112];
};

struct Unlocker {
  char unlock[32];
  std::exception_ptr status;  // Whichever thread next locks the device throws it.
};

// A launch on its way to the runtime. It holds the device's lock until the runtime has taken it.
struct Launch {
  void* vtable;
  MultiWait wait;
  std::vector<size_t> indices;
  std::vector<Unlocker> unlockers;
  std::vector<std::shared_ptr<Buffer>> parameters;
};

}  // namespace lazy
