#include "sluice/nn/autocast.h"

#include "ATen/autocast_mode.h"

namespace sluice {

namespace autocast = at::autocast;

AutocastScope::AutocastScope(c10::DeviceType device, c10::ScalarType precision)
    : device_(device), active_(precision != c10::kFloat && (device == c10::kCPU || device == c10::kCUDA)) {
  if (!active_) return;
  enabled_ = autocast::is_autocast_enabled(device);
  cached_ = autocast::is_autocast_cache_enabled();
  dtype_ = autocast::get_autocast_dtype(device);
  autocast::set_autocast_enabled(device, true);
  // A cached copy of a weight would join the graphs of different microbatches.
  autocast::set_autocast_cache_enabled(false);
  autocast::set_autocast_dtype(device, precision);
}

AutocastScope::~AutocastScope() {
  if (!active_) return;
  autocast::set_autocast_enabled(device_, enabled_);
  autocast::set_autocast_cache_enabled(cached_);
  autocast::set_autocast_dtype(device_, dtype_);
}

}  // namespace sluice
