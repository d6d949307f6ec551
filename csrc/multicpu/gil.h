#pragma once

#include <Python.h>

namespace multicpu {

// Lets go of the GIL for a scope if this thread holds it. torch_xla calls the plugin both ways,
// and the worker needs the GIL to make the progress that a blocked call waits for.
class WithoutGil {
 public:
  WithoutGil() : state_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  // During interpreter shutdown, taking the GIL unwinds a daemon thread.
  ~WithoutGil() noexcept(false) {
    if (state_) PyEval_RestoreThread(state_);
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

}  // namespace multicpu
