// Stands between torch_xla and the device's runtime.
#pragma once

#include <string>

#include "lazy.h"
#include "library.h"

namespace device {

// From now on, the text of a plugin's error begins with "RESOURCE_EXHAUSTED: " if that is its code.
// torch_xla 2.9 passes on only the text. Each program is compiled with the precision of
// precision.h. Call it before the runtime starts.
void InstallRuntime(const Library& xlac);

// Until it is given an empty name, torch_xla takes this for the name of any device on this thread.
// Under SPMD there is no other way to ask it about a real device.
void RenameDevices(std::string name);

bool IsSpmd(const lazy::Device& device);

}  // namespace device
