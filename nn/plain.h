// Turns the tuned operations off, so that there is something independent to check them against.
#ifndef SLUICE_NN_PLAIN_H_
#define SLUICE_NN_PLAIN_H_

#include <utility>

namespace sluice {

// While one lives, this thread's calls of nn/ are ATen's own operations, and autograd works out their gradients.
class PlainAutogradScope {
 public:
  PlainAutogradScope() : before_(std::exchange(active_, true)) {}
  PlainAutogradScope(const PlainAutogradScope&) = delete;
  PlainAutogradScope& operator=(const PlainAutogradScope&) = delete;
  ~PlainAutogradScope() { active_ = before_; }

  static bool active() { return active_; }

 private:
  static inline thread_local bool active_ = false;
  const bool before_;
};

}  // namespace sluice

#endif  // SLUICE_NN_PLAIN_H_
