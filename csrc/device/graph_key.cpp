#include "graph_key.h"

#include <atomic>
#include <utility>

#include "graph.h"

namespace device {
namespace {

lazy::Hash (*hash_of_kind)(const lazy::OpKind*);
lazy::Hash (*hash_of_bytes)(const void*, size_t);
lazy::OpKind input_kind;
thread_local uint64_t node_attributes = 0;
std::atomic<uint64_t> lowering_settings;

// An input's node outlives the operator that first used it, so its hash stays as it is.
lazy::Hash HashOfKind(const lazy::OpKind* kind) {
  lazy::Hash hash = hash_of_kind(kind);
  if (kind->symbol != input_kind.symbol) hash.low ^= node_attributes;
  return hash;
}

}  // namespace

void InstallGraphKey(const Library& xlac) {
  input_kind = KindNamed("xla::device_data");
  xlac.Find("_ZN5torch4lazy8DataHashEPKvm", &hash_of_bytes);
  xlac.Redirect("_ZNK5torch4lazy6OpKind4hashEv", HashOfKind, &hash_of_kind);
}

void CompleteKey(const std::vector<lazy::Value>& roots, lazy::PostOrder& graph) {
  // The map has an entry for each node, which we borrow for the node's position.
  auto& position = graph.emission_map;
  std::vector<std::pair<int*, int>> borrowed;
  borrowed.reserve(graph.nodes.size());
  std::vector<int> edges;
  for (const lazy::Node* node : graph.nodes) {
    for (const lazy::Output& operand : Operands(node)) edges.push_back(position.at(operand.node));
    int& entry = position.at(node);
    int index = static_cast<int>(borrowed.size());
    borrowed.emplace_back(&entry, std::exchange(entry, index));
  }
  for (const lazy::Value& root : roots) edges.push_back(position.at(root.node.get()));
  for (auto [entry, status] : borrowed) *entry = status;

  lazy::Hash hash = hash_of_bytes(edges.data(), edges.size() * sizeof(int));
  auto& key = graph.parameter_sequence;
  key.insert(key.end(), {hash.low, hash.high, lowering_settings.load()});
}

uint64_t SwapNodeAttributes(uint64_t attributes) {
  return std::exchange(node_attributes, attributes);
}

void SetLoweringSettings(uint64_t settings) { lowering_settings = settings; }

}  // namespace device
