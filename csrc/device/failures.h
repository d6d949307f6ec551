// Keeps track of the launches that the runtime refuses, as a chip does when it is out of memory.
//
// torch_xla launches on a thread of its own. It hands the error to whichever thread next locks the
// device, and leaves the results without buffers, on which a later launch or read crashes. Here the
// error is kept until Python has reported it, and such launches and reads are stopped.
#pragma once

#include <functional>
#include <string>

#include "lazy.h"
#include "library.h"

namespace device {

void InstallFailures(const Library& xlac);

// `explain` throws the error for a read that cannot go on.
void OnLostRead(std::function<void()> explain);

// The reads of a helper thread neither call back first, nor count as a report to the user.
void MarkHelperThread(bool is_one);
bool IsHelperThread();

// The process's launches are numbered from 1. This is the number of the last one.
int64_t Launches();
// Whether any launch has failed or was dropped, so that some tensors may have no buffer.
bool HasDropped();

// The next five are about the calling thread's device.

// The first failed launch that has not been reported, or 0. All later ones are dropped until it is:
// their collectives would meet those that the peers launched for the failed one.
int64_t UnreportedLaunch();
std::string Failure();
// Waits a moment for the runtime to take or refuse the launches that are on their way.
void Settle();
void Report();
// Drops all launches, since the device is stuck. An empty reason ends that.
void DropLaunches(const std::string& reason);

// Call these once the device's lock has been free.
void CheckRead(const lazy::TensorData& tensor);
void CheckJointRead();
[[noreturn]] void ThrowFailure();

}  // namespace device
