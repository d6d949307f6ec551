// Completes the key under which torch_xla keeps a graph's compiled program.
//
// A node's hash covers the hashes of its operands, and two inputs of one shape hash alike. So
// (a - b) / a and (a - b) / b have one key, unless it also covers the graph's edges.
#pragma once

#include "lazy.h"
#include "library.h"

namespace device {

void InstallGraphKey(const Library& xlac);

void CompleteKey(const std::vector<lazy::Value>& roots, lazy::PostOrder& graph);

// The nodes that this thread makes add `attributes` to their hashes. Returns the earlier value.
uint64_t SwapNodeAttributes(uint64_t attributes);

// All keys from now on cover this hash of the settings that the lowering reads.
void SetLoweringSettings(uint64_t settings);

}  // namespace device
