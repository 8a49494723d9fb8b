// Usage: worker train|gradients CONFIG [OVERRIDE...], once for each rank. Like `sluice worker` or gradient_worker, on a
// double that calls itself an H100. FAKE_GPU_BYTES, if set, is its memory. With FAKE_GPU_ABORT_HANGS, no abort of NCCL
// ever returns.
#include "sluice/cli/worker.h"

#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "sluice/base/status.h"
#include "sluice/cli/exit.h"
#include "sluice/engine/verify/kernel_check.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/memory_tracker.h"
#include "sluice/tests/fake_gpu/control.h"
#include "sluice/tests/programs/job_worker.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

int Run(int argc, char** argv) {
  fake_gpu::controls().name = "NVIDIA H100 80GB HBM3";
  if (std::getenv("FAKE_GPU_ABORT_HANGS") != nullptr) fake_gpu::controls().fault = fake_gpu::Fault::kAbortHangs;
  std::optional<MemoryTracker> tracker;
  const auto prepare = [&](JobSpec& job, Session& session) {
    job.device_type = at::kPrivateUse1;
    const at::Device device = DeviceOfRank(job.device_type, session.local_rank());
    // The check's own tensors would hide the peak memory of a small model. The gauge resets that peak.
    SLUICE_RETURN_IF_ERROR(CheckKernelsAtStartUp(session, device, PrecisionNamed(job.config.train().precision())));
    tracker.emplace(device);
    if (const char* bytes = std::getenv("FAKE_GPU_BYTES")) fake_gpu::controls().memory_limit = std::stoll(bytes);
    return absl::OkStatus();
  };
  if (argv[1] == std::string_view("train")) {
    const absl::StatusOr<LoadedConfig> config = LoadConfig(argv[2], {argv + 3, argv + argc});
    return Conclude(config.ok() ? RunWorker(*config, {}, /*serve=*/false, prepare) : config.status());
  }
  return RunJobWorker({argv + 2, argv + argc}, [&](JobSpec& job, Session& session) {
    SLUICE_RETURN_IF_ERROR(prepare(job, session));
    return WriteGradients(job, session);
  });
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) { return sluice::Run(argc, argv); }
