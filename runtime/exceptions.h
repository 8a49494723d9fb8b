// Converts between exceptions, such as LibTorch's, and absl::Status.

#ifndef SLUICE_RUNTIME_EXCEPTIONS_H_
#define SLUICE_RUNTIME_EXCEPTIONS_H_

#include <exception>
#include <new>
#include <stdexcept>
#include <string_view>

#include "absl/status/status.h"
#include "c10/util/Exception.h"

namespace sluice {

// Carries an error Status through code that cannot return one, such as a layer or a backward pass.
class StatusException : public std::runtime_error {
 public:
  explicit StatusException(const absl::Status& status)
      : std::runtime_error(std::string(status.message())), code_(status.code()) {}
  absl::Status status() const { return {code_, what()}; }

 private:
  absl::StatusCode code_;
};

inline void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw StatusException(status);
}

// Whether a CUDA error code tells of a fault in the hardware, which a new process may get past. The codes are the same
// in the runtime and the driver: uncorrectable errors of memory (214) and NVLink (220), a contained error (226), and
// those that follow a GPU's reset or loss (702, 719 and 999).
inline bool IsHardwareFault(int code) {
  return code == 214 || code == 220 || code == 226 || code == 702 || code == 719 || code == 999;
}

// Calls `function`, which returns a Status or a StatusOr, and turns any exception into an error. A StatusException
// keeps its code, running out of memory gives kResourceExhausted, a GPU's hardware fault gives kAborted, and anything
// else gives kInternal.
template <typename Function>
auto CatchExceptions(const Function& function) -> decltype(function()) {
  try {
    return function();
  } catch (const StatusException& error) {
    return error.status();
  } catch (const c10::OutOfMemoryError& error) {
    return absl::ResourceExhaustedError(error.what_without_backtrace());
  } catch (const c10::AcceleratorError& error) {
    const std::string_view message = error.what_without_backtrace();
    return IsHardwareFault(error.get_error_code()) ? absl::AbortedError(message) : absl::InternalError(message);
  } catch (const c10::Error& error) {
    // LibTorch's CPU allocator has no exception type for running out of memory, so its message is matched.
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

#endif  // SLUICE_RUNTIME_EXCEPTIONS_H_
