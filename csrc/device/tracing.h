// Follows the tensors that torch_xla makes while a program is traced.
#pragma once

#include <functional>
#include <string>

#include "lazy.h"
#include "library.h"

namespace device {

void InstallTracing(const Library& xlac);

void NoteTensor(const lazy::TensorData& tensor);

// On the calling thread's device.
int64_t TensorsMade();

// Counts a rank's tensors anew. `alarm` is called for each one after the first `quiet`.
void SetAlarm(int64_t quiet, void (*alarm)());
int64_t TensorsSinceAlarmWasSet();
// Only the tensors of the main thread count, and those of a thread that calls this.
void MarkRankThread();

// `report` gets the text of the node of each tensor that this thread makes. It may be empty.
void ReportNodes(std::function<void(const std::string&)> report);

}  // namespace device
