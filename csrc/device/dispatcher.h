// The parts of c10's dispatcher that we use, as torch 2.8 and 2.9 lay them out. See lazy.h.
#pragma once

#include <cstdint>
#include <vector>

namespace dispatcher {

enum Tag : uint32_t { kNone = 0, kTensor = 1, kDouble = 3, kInt = 5 };

struct List;

// An argument. The address of one that holds a tensor is that of an at::Tensor.
struct Value {
  union {
    double real;
    int64_t integer;
    const List* list;
  };
  Tag tag;
};

using Stack = std::vector<Value>;

struct List {
  char header[16];
  std::vector<Value> elements;
};

struct Operator {
  ~Operator() {}  // torch's has a destructor, so it is returned through memory.

  void* entry;
  void* iterator;
};

struct Kernel {
  void* functor;
  void (*boxed)(void* functor, const Operator&, uint64_t keys, Stack*);
  void* unboxed;
  void* symbolic_unboxed;
};

}  // namespace dispatcher
