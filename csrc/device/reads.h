// Keeps a read from running a traced collective, which the step's own launch would then repeat.
//
// torch_xla reads in two ways. It waits for the device and then reads one tensor: we call back
// before that wait. Or it launches the graphs of several tensors and keeps those graphs: we refuse
// such a launch if it holds a collective.
#pragma once

#include <functional>
#include <string>

#include "lazy.h"
#include "library.h"

namespace device {

void InstallReads(const Library& xlac);

// `before_read` learns whether the tensor depends on a node whose name begins with `prefix`.
// Call this once.
void WatchReads(std::string prefix, std::function<void(bool)> before_read);

// Forgets the verdict on a graph that was only hashed or compiled.
void BeginGraph();

// Throws now, or when the graph is about to run, if it would run a collective ahead of its step.
void CheckLaunch(const lazy::PostOrder& graph, const lazy::Collection& collection);
void CheckExecution(const lazy::Collection& collection);

}  // namespace device
