// Runs layers under LibTorch's automatic mixed precision.

#ifndef SLUICE_ENGINE_EXECUTION_AUTOCAST_H_
#define SLUICE_ENGINE_EXECUTION_AUTOCAST_H_

#include "c10/core/DeviceType.h"
#include "c10/core/ScalarType.h"

namespace sluice {

// While it lives, LibTorch's own operations on this thread run as under torch.autocast. For float32 it does nothing.
//
// On a GPU it also keeps scaled_dot_product_attention() from choosing cuDNN, which takes about a second to plan for
// each new shape. Chat data has a new length in nearly every microbatch.
class AutocastScope {
 public:
  AutocastScope(c10::DeviceType device, c10::ScalarType precision);
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope();

 private:
  const c10::DeviceType device_;
  const bool active_;
  // The settings from before the scope, which the destructor restores.
  bool enabled_ = false;
  bool cached_ = false;
  bool cudnn_attention_ = false;
  c10::ScalarType dtype_ = c10::kFloat;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_AUTOCAST_H_
