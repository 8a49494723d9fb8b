#include "sluice/python/native/calls.h"

#include <optional>
#include <string>

namespace sluice::python {
namespace {

// Both are used only under the GIL.
PyObject* kept_exception = nullptr;
bool prints_tracebacks = false;

py::module_ Errors() { return py::module_::import("sluice.errors"); }

}  // namespace

Object::Object(py::object object)
    : object_(new py::object(std::move(object)), [](const py::object* held) {
        const py::gil_scoped_acquire gil;
        delete held;
      }) {}

void PrintTracebacks() { prints_tracebacks = true; }

void ThrowAsStatus(py::error_already_set& error) {
  py::object exception = error.value();
  if (error.trace()) PyException_SetTraceback(exception.ptr(), error.trace().ptr());
  const auto [code, message] = Errors().attr("status_of")(exception).cast<std::pair<int, std::string>>();
  const bool lost_gpu = py::isinstance(exception, py::module_::import("torch").attr("AcceleratorError")) &&
                        IsHardwareFault(py::getattr(exception, "error_code", py::int_(0)).cast<int>());
  const absl::Status status(lost_gpu ? absl::StatusCode::kAborted : static_cast<absl::StatusCode>(code), message);
  if (!prints_tracebacks) {
    Py_XDECREF(std::exchange(kept_exception, exception.release().ptr()));
  } else if (absl::IsInternal(status)) {
    py::module_::import("traceback").attr("print_exception")(exception);
  }
  throw StatusException(status);
}

void Raise(const absl::Status& failure) {
  auto cause = py::reinterpret_steal<py::object>(std::exchange(kept_exception, nullptr));
  // LibTorch's autograd engine leaves the exception of a backward function pending.
  if (PyErr_Occurred() != nullptr) {
    const py::error_already_set pending;
    cause = pending.value();
    if (pending.trace()) PyException_SetTraceback(cause.ptr(), pending.trace().ptr());
  }
  const py::object exception = Errors().attr("exception_for")(static_cast<int>(failure.code()),
                                                              py::bytes(failure.message()), cause ? cause : py::none());
  py::set_error(py::type::handle_of(exception), exception);
  throw py::error_already_set();
}

}  // namespace sluice::python
