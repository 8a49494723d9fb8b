// Turns the custom kernels off, so that there is an independent reference to check them against.
#ifndef SLUICE_NN_BACKEND_REFERENCE_SCOPE_H_
#define SLUICE_NN_BACKEND_REFERENCE_SCOPE_H_

#include <utility>

namespace sluice {

// While a ReferenceScope exists, the operations of nn/ run on this thread as plain ATen operations, and autograd
// derives their gradients.
class ReferenceScope {
 public:
  ReferenceScope() : before_(std::exchange(active_, true)) {}
  ReferenceScope(const ReferenceScope&) = delete;
  ReferenceScope& operator=(const ReferenceScope&) = delete;
  ~ReferenceScope() { active_ = before_; }

  static bool active() { return active_; }

 private:
  static inline thread_local bool active_ = false;
  const bool before_;
};

}  // namespace sluice

#endif  // SLUICE_NN_BACKEND_REFERENCE_SCOPE_H_
