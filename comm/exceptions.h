#ifndef SLUICE_COMM_EXCEPTIONS_H_
#define SLUICE_COMM_EXCEPTIONS_H_

#include <exception>
#include <new>
#include <string_view>

#include "absl/status/status.h"
#include "c10/util/Exception.h"

namespace sluice {

// Calls `function`, which returns a Status or a StatusOr, and turns an exception into a failure. kResourceExhausted
// means out of memory.
template <typename Function>
auto CatchExceptions(const Function& function) -> decltype(function()) {
  try {
    return function();
  } catch (const c10::OutOfMemoryError& error) {
    return absl::ResourceExhaustedError(error.what_without_backtrace());
  } catch (const c10::Error& error) {
    // The CPU's allocator has no exception type of its own.
    const std::string_view message = error.what_without_backtrace();
    return message.find("DefaultCPUAllocator") == std::string_view::npos ? absl::InternalError(message)
                                                                         : absl::ResourceExhaustedError(message);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of host memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  } catch (...) {
    return absl::InternalError("an exception of unknown type");
  }
}

}  // namespace sluice

#endif  // SLUICE_COMM_EXCEPTIONS_H_
