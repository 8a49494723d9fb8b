// Calls between Python and the engine: who holds the GIL, and how errors cross.

#ifndef SLUICE_PYTHON_NATIVE_CALLS_H_
#define SLUICE_PYTHON_NATIVE_CALLS_H_

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "sluice/python/native/casters.h"
#include "sluice/runtime/exceptions.h"

namespace sluice::python {

// Turns a Python exception into a StatusException. The exception itself is kept for Raise().
[[noreturn]] void ThrowAsStatus(py::error_already_set& error);

// Makes ThrowAsStatus() print an exception's traceback and not keep it, for a program that reports failures itself.
void PrintTracebacks();

// Raises the Python exception that caused `failure` on this rank, or else the package's own exception for it.
[[noreturn]] void Raise(const absl::Status& failure);

// A Python object that C++ code may copy, call and destroy without holding the GIL.
class Object {
 public:
  explicit Object(py::object object);

  // Calls `body` with the object, under the GIL. A Python exception leaves as a StatusException.
  template <typename Body>
  auto With(const Body& body) const {
    const py::gil_scoped_acquire gil;
    try {
      return body(*object_);
    } catch (py::error_already_set& error) {
      ThrowAsStatus(error);
    }
  }

  template <typename Result = void, typename... Arguments>
  Result Call(const char* method, const Arguments&... arguments) const {
    return With([&](const py::object& self) { return self.attr(method)(arguments...).template cast<Result>(); });
  }

 private:
  std::shared_ptr<py::object> object_;
};

inline void ValueOrRaise(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  ValueOrRaise(result.status());
  return *std::move(result);
}

// Runs `body`, which returns a Status or a StatusOr, without the GIL. Returns its value, or raises its error.
template <typename Body>
auto Unlocked(const Body& body) {
  return ValueOrRaise([&] {
    const py::gil_scoped_release release;
    return CatchExceptions(body);
  }());
}

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_CALLS_H_
