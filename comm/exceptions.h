#ifndef SLUICE_COMM_EXCEPTIONS_H_
#define SLUICE_COMM_EXCEPTIONS_H_

#include <exception>

#include "absl/status/status.h"
#include "c10/util/Exception.h"

namespace sluice {

// Calls `function`, which returns a Status or a StatusOr, and turns an exception into a failure.
template <typename Function>
auto CatchExceptions(const Function& function) -> decltype(function()) {
  try {
    return function();
  } catch (const c10::OutOfMemoryError& error) {
    return absl::ResourceExhaustedError(error.what_without_backtrace());
  } catch (const c10::Error& error) {
    return absl::InternalError(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  } catch (...) {
    return absl::InternalError("an exception of unknown type");
  }
}

}  // namespace sluice

#endif  // SLUICE_COMM_EXCEPTIONS_H_
