#include "sluice/cli/bench_kernels.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "c10/core/DeviceGuard.h"
#include "sluice/base/clock.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/verify/kernel_cases.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/streams.h"
#include "sluice/runtime/tensor_arena.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

// Returns the microseconds per call in the fastest of a few rounds of calls.
double Time(const CaseRun& run, at::Device device) {
  const int calls = device.is_cpu() ? 1 : 10;
  absl::Duration best = absl::InfiniteDuration();
  for (int round = 0; round < 3; ++round) {
    const absl::Duration start = MonotonicNow();
    for (int call = 0; call < calls; ++call) run();
    if (!device.is_cpu()) CurrentStream(device).synchronize();
    best = std::min(best, (MonotonicNow() - start) / calls);
  }
  return absl::ToDoubleMicroseconds(best);
}

// Returns the layer sizes of Qwen 2.5 1.5B for a GPU and of SmolLM2-135M for the CPU, both with a smaller vocabulary.
CaseSizes SizesFor(at::Device device, std::optional<int64_t> given) {
  const int64_t tokens = given.value_or(device.is_cpu() ? 256 : 4096);
  const int64_t length = std::min<int64_t>(tokens, 1024);
  if (device.is_cpu()) return {tokens / length, length, 576, 1536, 3, 3, 64, 4096};
  return {tokens / length, length, 1536, 8960, 2, 6, 128, 32768};
}

absl::Status Run(at::Device device, at::ScalarType precision, const KernelBenchFlags& flags) {
  const c10::DeviceGuard on_device(device);
  const CaseSetup ours{SizesFor(device, flags.tokens), device, precision, precision};
  CaseSetup plain = ours;
  plain.reference = true;
  CaseSetup exact = plain;
  exact.dtype = precision == at::kFloat ? at::kDouble : at::kFloat;
  if (!flags.json) {
    std::cout << absl::StrFormat("%s, %s, %d tokens, forward and backward\n%-32s%12s%15s%10s%20s\n",
                                 device.is_cpu() ? "CPU" : GpuModelOf(device).name, c10::toString(precision),
                                 ours.sizes.batch * ours.sizes.length, "", "kernel (us)", "LibTorch (us)", "speed-up",
                                 "error / tolerance");
  }
  int mismatches = 0;
  for (const KernelCase& each : KernelCases()) {
    const double error = each.ErrorOf(ours, exact);
    const bool matches = error <= 1;
    const double fused = Time(each.Prepare(ours), device);
    const double reference = Time(each.Prepare(plain), device);
    mismatches += matches ? 0 : 1;
    std::cout << (flags.json ? ToText(OrderedJson{{"case", each.name},
                                                  {"microseconds", fused},
                                                  {"reference_microseconds", reference},
                                                  {"error", error}})
                             : absl::StrFormat("%-32s%12.0f%15.0f%10.2f%20.2f%s", each.name, fused, reference,
                                               reference / fused, error, matches ? "" : "  MISMATCH"))
              << "\n"
              << std::flush;
  }
  if (mismatches > 0) return absl::InternalError(Count(mismatches, "case") + " did not match the reference");
  if (!flags.json) std::cout << "All kernels match their references.\n";
  return absl::OkStatus();
}

}  // namespace

absl::Status BenchKernels(const KernelBenchFlags& flags) {
  const absl::StatusOr<at::DeviceType> type = ChooseDeviceType(flags.device);
  if (!type.ok()) return BadInput("--device ", type.status().message());
  UseTensorArena();
  return CatchExceptions(
      [&] { return Run(DeviceOfRank(*type, 0), PrecisionNamed(ResolvePrecision(flags.precision, *type)), flags); });
}

}  // namespace sluice
