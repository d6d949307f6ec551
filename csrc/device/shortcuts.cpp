#include "shortcuts.h"

#include <atomic>
#include <cfloat>
#include <cmath>
#include <stdexcept>
#include <unordered_map>

#include "dispatcher.h"
#include "library.h"

namespace device {
namespace {

using dispatcher::Kernel;
using dispatcher::Value;

// As c10 numbers them.
constexpr int32_t kCpu = 0, kXla = 9;
constexpr int32_t kInt64 = 4, kFloat16 = 5, kFloat32 = 6, kFloat64 = 7, kBool = 11, kBfloat16 = 15;

void* (*the_dispatcher)();
dispatcher::Operator (*find_operator)(void*, const char*, const char*);
Kernel* (*kernel_for)(void* entry, uint16_t key);
void (*update_table)(void* entry, void* dispatcher, uint16_t key);
bool (*is_int_list)(const Value*);
int8_t (*result_type)(const Value*, const Value*);
// These are of torch's stable C interface, and return 0 on success.
int32_t (*get_device_type)(const Value*, int32_t*);
int32_t (*get_dtype)(const Value*, int32_t*);
int32_t (*get_dim)(const Value*, int64_t*);

struct Shortcut {
  Kernel stock, python;
  std::vector<uint32_t> usual;
};

// By the functor of the kernel in Python. Never destroyed, since threads may trace during exit.
auto& shortcuts = *new std::unordered_map<void*, Shortcut>;
std::atomic<bool> is_closed;

void FindFunctions() {
  Library torch("libtorch_cpu.so");
  torch.Find("_ZN3c1010Dispatcher13realSingletonEv", &the_dispatcher);
  torch.Find("_ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_", &find_operator);
  torch.Find("_ZNK3c104impl13OperatorEntry20kernelForDispatchKeyENS_11DispatchKeyE", &kernel_for);
  torch.Find("_ZN3c104impl13OperatorEntry14updateFallbackERKNS_10DispatcherENS_11DispatchKeyE",
             &update_table);
  torch.Find("_ZNK3c106IValue9isIntListEv", &is_int_list);
  torch.Find("_ZN2at6native11result_typeERKNS_6TensorES3_", &result_type);
  torch.Find("aoti_torch_get_device_type", &get_device_type);
  torch.Find("aoti_torch_get_dtype", &get_dtype);
  torch.Find("aoti_torch_get_dim", &get_dim);
}

void* EntryOf(const std::string& name, const std::string& overload) {
  if (!get_dim) FindFunctions();
  return find_operator(the_dispatcher(), name.c_str(), overload.c_str()).entry;
}

Kind KindOfTensor(const Value* tensor) {
  int32_t device, dtype;
  int64_t rank;
  if (get_device_type(tensor, &device) || get_dtype(tensor, &dtype) || get_dim(tensor, &rank)) {
    return kOther;
  }
  if (device == kCpu && !rank) {
    // A Python float arrives as float64, and only promotion tells it from a tensor of that dtype.
    bool is_float = dtype == kFloat64 && result_type(tensor, tensor) == kFloat32;
    return is_float || dtype == kInt64 ? kNumber : kOther;
  }
  if (device != kXla) return kOther;
  if (dtype == kFloat32) return rank ? kFloat32Array : kFloat32Scalar;
  if (dtype == kBfloat16 || dtype == kFloat16 || dtype == kFloat64) {
    return rank ? kOtherFloatArray : kOtherFloatScalar;
  }
  if (dtype == kInt64) return kLongs;
  return dtype == kBool ? kBools : kOtherTensor;
}

Kind KindOf(const Value& value) {
  if (value.tag == dispatcher::kTensor) return KindOfTensor(&value);
  if (value.tag == dispatcher::kNone) return kNone;
  if (value.tag == dispatcher::kDouble) return std::abs(value.real) <= FLT_MAX ? kNumber : kOther;
  if (value.tag == dispatcher::kInt) {
    if (value.integer == kFloat32) return kFloat32Dtype;  // A dtype arrives as its number.
    return value.integer < 0 ? kNegative : kOtherNatural;
  }
  return is_int_list(&value) && !value.list->elements.empty() ? kDims : kOther;
}

// The arguments are the last values on the stack.
void Choose(void* functor, const dispatcher::Operator& op, uint64_t keys,
            dispatcher::Stack* stack) {
  const Shortcut& shortcut = shortcuts.at(functor);
  const Value* argument = stack->data() + stack->size() - shortcut.usual.size();
  bool is_usual = !is_closed;
  for (uint32_t kinds : shortcut.usual) {
    is_usual = is_usual && (kinds == kAny || kinds & KindOf(*argument));
    ++argument;
  }
  const Kernel& kernel = is_usual ? shortcut.stock : shortcut.python;
  kernel.boxed(kernel.functor, op, keys, stack);
}

}  // namespace

uintptr_t FindKernel(const std::string& name, const std::string& overload, uint16_t key) {
  void* entry = EntryOf(name, overload);
  return reinterpret_cast<uintptr_t>(kernel_for(entry, key));
}

void AddShortcut(const std::string& name, const std::string& overload, uint16_t key,
                 uintptr_t stock, std::vector<uint32_t> usual) {
  void* entry = EntryOf(name, overload);
  Kernel* python = kernel_for(entry, key);
  // A kernel in Python has a functor of its own, and can be called only with a stack.
  if (!python->functor || !python->boxed || python->unboxed || python->symbolic_unboxed) {
    throw std::runtime_error("a kernel has another layout");
  }
  shortcuts[python->functor] = {*reinterpret_cast<Kernel*>(stock), *python, std::move(usual)};
  python->boxed = Choose;
  update_table(entry, the_dispatcher(), key);  // The table holds copies of the kernels.
}

void CloseShortcuts() { is_closed = true; }

}  // namespace device
