// ThreadSanitizer annotations, for `tools/sanitize thread`. Abseil's locks live in a library that is not instrumented,
// so the sanitizer cannot see the ordering that they give. The functions here interpose on those locks, for our code
// and gRPC's, and report the ordering to the sanitizer.

#include <dlfcn.h>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "grpc/grpc.h"

// NOLINTBEGIN(clang-diagnostic-reserved-identifier): the sanitizer's names.
extern "C" {
// The bounds of this program's own code, from the linker.
extern const char __executable_start;
extern const char etext;

void __tsan_acquire(const void* address);
void __tsan_release(const void* address);

// The sanitizer sees these libraries' calls of malloc and memcpy, but not the atomics that order those calls.
const char* __tsan_default_suppressions() {
  return "called_from_lib:libgrpc.so\ncalled_from_lib:libgrpc++.so\ncalled_from_lib:libgpr.so\ncalled_from_lib:libabsl_"
         "status.so\n"
         "called_from_lib:libabsl_synchronization.so\ncalled_from_lib:libabsl_cord_internal.so\ncalled_from_lib:"
         "libprotobuf.so\n";
}
}
// NOLINTEND(clang-diagnostic-reserved-identifier)

namespace {

// gRPC orders an operation's start before its completion with atomics, which the sanitizer cannot see. So each start
// releases this address, and the completing thread acquires it when it takes one of gRPC's own locks.
char started_operations = 0;

// Returns the library's own definition of the interposing function that calls Original().
template <typename Signature>
[[gnu::noinline]] Signature* Original() {
  Dl_info caller = {};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Signature*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

// Any thread may evaluate a condition, on the waiter's behalf and under its lock.
template <typename Wait>
bool AwaitWith(absl::Mutex* mutex, const absl::Condition& condition, const Wait& wait) {
  const auto annotated = [&] {
    __tsan_acquire(mutex);
    const bool holds = condition.Eval();
    __tsan_release(mutex);
    return holds;
  };
  const absl::Condition outer(&annotated);
  __tsan_release(mutex);
  const bool result = wait(outer);
  __tsan_acquire(mutex);
  return result;
}

}  // namespace

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag, void* reserved) {
  static auto* const kOriginal = Original<decltype(grpc_call_start_batch)>();
  __tsan_release(&started_operations);
  return kOriginal(call, ops, nops, tag, reserved);
}

namespace absl {

using synchronization_internal::KernelTimeout;

void Mutex::lock() {
  static auto* const kOriginal = Original<void(Mutex*)>();
  kOriginal(this);
  __tsan_acquire(this);
  const void* caller = __builtin_return_address(0);
  if (caller < &__executable_start || caller > &etext) __tsan_acquire(&started_operations);
}

void Mutex::unlock() {
  static auto* const kOriginal = Original<void(Mutex*)>();
  __tsan_release(this);
  kOriginal(this);
}

bool Mutex::AwaitCommon(const Condition& cond, KernelTimeout t) {
  static auto* const kOriginal = Original<bool(Mutex*, const Condition&, KernelTimeout)>();
  return AwaitWith(this, cond, [&](const Condition& outer) { return kOriginal(this, outer, t); });
}

bool Mutex::LockWhenCommon(const Condition& cond, KernelTimeout t, bool /*write*/) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  lock();
  return AwaitCommon(cond, t);
}

bool CondVar::WaitCommon(Mutex* mutex, KernelTimeout t) {
  static auto* const kOriginal = Original<bool(CondVar*, Mutex*, KernelTimeout)>();
  __tsan_release(mutex);
  const bool result = kOriginal(this, mutex, t);
  __tsan_acquire(mutex);
  return result;
}

void Notification::Notify() {
  static auto* const kOriginal = Original<void(Notification*)>();
  __tsan_release(this);
  kOriginal(this);
}

void Notification::WaitForNotification() const {
  static auto* const kOriginal = Original<void(const Notification*)>();
  kOriginal(this);
  __tsan_acquire(this);
}

}  // namespace absl
