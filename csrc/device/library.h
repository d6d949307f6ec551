// Calls into torch, and redirects the calls that torch_xla makes to it.
#pragma once

#include <string>

namespace device {

// A shared library that is already loaded. Errors are std::runtime_error.
class Library {
 public:
  explicit Library(const std::string& path);

  // Finds a function in the library or in one that it depends on.
  template <typename Function>
  void Find(const char* symbol, Function** found) const {
    *found = reinterpret_cast<Function*>(Address(symbol));
  }

  // Makes this library's own calls of an imported function reach `replacement`.
  template <typename Function>
  void Redirect(const char* symbol, Function* replacement, Function** original) const {
    Find(symbol, original);
    WriteSlots(symbol, reinterpret_cast<void*>(replacement));
  }

 private:
  void* Address(const char* symbol) const;
  void WriteSlots(const char* symbol, void* address) const;

  std::string path_;
  void* handle_;
};

}  // namespace device
