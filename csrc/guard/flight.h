#pragma once

#include <deque>
#include <string>

#include "calls.h"

namespace guard {

// The last `limit` calls as a pickle in the format of PyTorch's flight recorder. `world` is the
// stream of the collectives of all ranks. Needs no GIL.
std::string FlightRecord(const std::deque<Call>& calls, size_t limit, bool complete,
                         const Stream* world);

// Replaces a file, but never follows a link there, with one that only its owner can read.
bool WritePrivately(const std::string& path, const std::string& bytes);

}  // namespace guard
