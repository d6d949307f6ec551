#include "precision.h"

#include <atomic>
#include <cstdint>

namespace device {
namespace {

// Field numbers in XLA's hlo.proto and xla_data.proto.
constexpr int kComputations = 3, kInstructions = 2, kOpcode = 2, kPrecisionConfig = 51;
constexpr int kOperandPrecision = 1;
constexpr int kVarint = 0, kFixed64 = 1, kBytes = 2;

std::atomic<int> matmul_precision, convolution_precision;

uint64_t TakeVarint(std::string_view& rest) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    auto byte = static_cast<uint8_t>(rest.at(0));
    rest.remove_prefix(1);
    value |= static_cast<uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) break;
  }
  return value;
}

void AppendVarint(std::string& message, uint64_t value) {
  for (; value >= 0x80; value >>= 7) message += static_cast<char>(value | 0x80);
  message += static_cast<char>(value);
}

void AppendField(std::string& message, int number, std::string_view bytes) {
  AppendVarint(message, number << 3 | kBytes);
  AppendVarint(message, bytes.size());
  message += bytes;
}

// Calls `visit(number, payload, whole field)` for each field. Only bytes count as a payload.
template <typename Visit>
void ForEachField(std::string_view rest, Visit visit) {
  while (!rest.empty()) {
    std::string_view start = rest;
    uint64_t key = TakeVarint(rest), type = key & 7;
    uint64_t size = type == kFixed64 ? 8 : 4;
    if (type == kVarint || type == kBytes) size = TakeVarint(rest) * (type == kBytes);
    std::string_view payload = rest.substr(0, type == kBytes ? size : 0);
    rest = rest.substr(size);
    visit(key >> 3, payload, start.substr(0, start.size() - rest.size()));
  }
}

template <typename Change>
std::string WithEach(std::string_view message, int wanted, Change change) {
  std::string changed;
  ForEachField(message, [&](int number, std::string_view payload, std::string_view field) {
    if (number == wanted) return AppendField(changed, number, change(payload));
    changed += field;
  });
  return changed;
}

std::string_view Find(std::string_view message, int wanted) {
  std::string_view found;
  ForEachField(message, [&](int number, std::string_view payload, std::string_view) {
    if (number == wanted) found = payload;
  });
  return found;
}

std::string Raised(std::string_view instruction) {
  std::string_view opcode = Find(instruction, kOpcode);
  int least = opcode == "dot" ? matmul_precision.load() : 0;
  if (opcode == "convolution") least = convolution_precision;
  if (!least) return std::string(instruction);
  std::string_view given = Find(Find(instruction, kPrecisionConfig), kOperandPrecision);
  if (!given.empty() && given[0] >= least) return std::string(instruction);

  std::string raised, config;
  ForEachField(instruction, [&](int number, std::string_view, std::string_view field) {
    if (number != kPrecisionConfig) raised += field;
  });
  AppendField(config, kOperandPrecision, std::string(2, static_cast<char>(least)));
  AppendField(raised, kPrecisionConfig, config);
  return raised;
}

}  // namespace

void SetLeastPrecision(int of_matmuls, int of_convolutions) {
  matmul_precision = of_matmuls;
  convolution_precision = of_convolutions;
}

std::string WithLeastPrecision(std::string_view module) {
  return WithEach(module, kComputations, [](std::string_view computation) {
    return WithEach(computation, kInstructions, Raised);
  });
}

}  // namespace device
