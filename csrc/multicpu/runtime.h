#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "queue.h"

// The calls from the plugin into torch_xla_ext.multicpu.runtime. They take the GIL, so torch_xla's
// own threads must not reach them, and they throw std::runtime_error.
namespace multicpu {

struct Topology {
  int process;
  std::vector<std::pair<int, int>> devices;  // The id and the process of each.
  std::vector<size_t> type_bytes;            // By PJRT_Buffer_Type; 0 if unsupported.
};

Topology Connect();
std::shared_ptr<Program> Compile(std::string_view format, std::string_view code,
                                 std::string_view options);

}  // namespace multicpu
