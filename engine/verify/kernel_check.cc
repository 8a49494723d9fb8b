#include "sluice/engine/verify/kernel_check.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <mutex>
#include <string>

#include "absl/strings/str_format.h"
#include "sluice/base/status.h"
#include "sluice/engine/verify/kernel_cases.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

// These sizes give rows of more than one warp, whole vector loads and a partial one, and a head dimension that flash
// attention takes.
constexpr CaseSizes kSizes{.batch = 2,
                           .length = 5,
                           .hidden_size = 264,
                           .intermediate_size = 20,
                           .kv_heads = 1,
                           .group_size = 2,
                           .head_dim = 64,
                           .vocabulary_size = 275};

// Describes the first case that fails, or returns "".
absl::StatusOr<std::string> FindMismatch(at::Device device, at::ScalarType precision) {
  for (const KernelCase& each : KernelCases()) {
    const absl::StatusOr<double> error = CatchExceptions(
        [&]() -> absl::StatusOr<double> { return each.ErrorOf({kSizes, device, precision, precision}); });
    if (absl::IsResourceExhausted(error.status())) return error.status();
    if (!error.ok()) return absl::StrFormat("\"%s\" failed: %s", each.name, error.status().message());
    if (!(*error <= 1)) return absl::StrFormat("\"%s\" is off by %.3g times its tolerance", each.name, *error);
  }
  return "";
}

absl::StatusOr<std::string> CachedMismatch(at::Device device, at::ScalarType precision) {
  static std::mutex mutex;
  static auto* const kFound = new std::map<std::pair<std::string, at::ScalarType>, std::string>;
  const std::scoped_lock lock(mutex);
  const std::pair key(device.str(), precision);
  if (!kFound->contains(key)) {
    SLUICE_ASSIGN_OR_RETURN(std::string mismatch, FindMismatch(device, precision));
    kFound->emplace(key, std::move(mismatch));
  }
  return kFound->at(key);
}

}  // namespace

absl::Status CheckKernelsAtStartUp(Session& session, at::Device device, at::ScalarType precision) {
  if (!IsCudaType(device.type())) return absl::OkStatus();
  session.Work("the check of the GPU kernels");
  SLUICE_ASSIGN_OR_RETURN(const std::string own,
                          HasCudaKernels(device) ? CachedMismatch(device, precision) : "they failed earlier");
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                          session.AllGather(own.empty() ? "" : absl::StrCat("(", GpuModelOf(device).name, "), ", own)));
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return absl::OkStatus();
  DisableGpuKernels();
  if (session.rank() == 0) {
    std::cerr << absl::StrCat("sluice: WARNING: the GPU kernels do not match their reference. On rank ",
                              first - all.begin(), " ", *first,
                              ". All ranks now use LibTorch's own operations, which are slower and take more memory. "
                              "Please report this, with the output of `sluice bench kernels`.\n");
  }
  return absl::OkStatus();
}

}  // namespace sluice
