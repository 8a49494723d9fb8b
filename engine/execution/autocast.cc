#include "sluice/engine/execution/autocast.h"

#include "ATen/Context.h"
#include "ATen/autocast_mode.h"
#include "sluice/nn/backend/dispatch.h"

namespace sluice {

namespace autocast = at::autocast;

AutocastScope::AutocastScope(c10::DeviceType device, c10::ScalarType precision)
    : device_(device), active_(precision != c10::kFloat && (device == c10::kCPU || IsCudaType(device))) {
  if (!active_) return;
  enabled_ = autocast::is_autocast_enabled(device);
  cached_ = autocast::is_autocast_cache_enabled();
  dtype_ = autocast::get_autocast_dtype(device);
  autocast::set_autocast_enabled(device, true);
  // A cached copy of a weight would join the graphs of different microbatches.
  autocast::set_autocast_cache_enabled(false);
  autocast::set_autocast_dtype(device, precision);
  cudnn_attention_ = at::globalContext().userEnabledCuDNNSDP();
  if (device != c10::kCPU) at::globalContext().setSDPUseCuDNN(false);
}

AutocastScope::~AutocastScope() {
  if (!active_) return;
  autocast::set_autocast_enabled(device_, enabled_);
  autocast::set_autocast_cache_enabled(cached_);
  autocast::set_autocast_dtype(device_, dtype_);
  if (device_ != c10::kCPU) at::globalContext().setSDPUseCuDNN(cudnn_attention_);
}

}  // namespace sluice
