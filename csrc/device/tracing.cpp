#include "tracing.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <stdexcept>

#include "siblings.h"

namespace device {
namespace {

using ToString = std::string(const lazy::Node*);
constexpr int kToStringSlot = 9;  // Among the virtual functions of a node.

std::atomic<int64_t> quiet_tensors;
ForEachDevice<std::atomic<int64_t>> made_on, since_alarm;
thread_local bool runs_rank = syscall(SYS_gettid) == getpid();
std::atomic<void (*)()> alarm_function;
thread_local std::function<void(const std::string&)> report_node;

}  // namespace

void InstallTracing(const Library& xlac) {
  ToString *to_string, **table;
  xlac.Find("_ZNK5torch4lazy4Node8ToStringB5cxx11Ev", &to_string);
  xlac.Find("_ZTVN5torch4lazy4NodeE", &table);
  // A table begins with an offset and the type.
  if (table[2 + kToStringSlot] != to_string) throw std::runtime_error("a node has another layout");
}

void NoteTensor(const lazy::TensorData& tensor) {
  size_t slot = SlotOf(tensor.device);
  ++made_on[slot];
  // Other threads upload batches at their own pace, which would move the alarm.
  if (auto alarm = alarm_function.load(); alarm && runs_rank && ++since_alarm[slot] > quiet_tensors)
    alarm();
  if (const lazy::Node* node = tensor.ir_value.node.get(); node && report_node) {
    report_node(static_cast<ToString**>(node->vtable)[kToStringSlot](node));
  }
}

int64_t TensorsMade() { return made_on[OwnSlot()]; }

void SetAlarm(int64_t quiet, void (*alarm)()) {
  since_alarm[OwnSlot()] = 0;
  quiet_tensors = quiet;
  alarm_function = alarm;
}

int64_t TensorsSinceAlarmWasSet() { return since_alarm[OwnSlot()]; }

void MarkRankThread() { runs_rank = true; }

void ReportNodes(std::function<void(const std::string&)> report) {
  report_node = std::move(report);
}

}  // namespace device
