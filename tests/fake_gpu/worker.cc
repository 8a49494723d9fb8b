// Usage: worker train|gradients CONFIG [OVERRIDE...], once for each rank. Like `sluice worker` or gradient_worker, on a
// double that calls itself an H100. FAKE_GPU_BYTES, if set, is its memory.
#include <cstdlib>
#include <string>
#include <string_view>

#include "sluice/base/status.h"
#include "sluice/engine/verify/kernel_check.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/memory_tracker.h"
#include "sluice/tests/fake_gpu/control.h"
#include "sluice/tests/programs/job_worker.h"
#include "sluice/trainer/settings.h"
#include "sluice/trainer/train.h"

int main(int argc, char** argv) {
  sluice::fake_gpu::controls().name = "NVIDIA H100 80GB HBM3";
  return sluice::RunJobWorker({argv + 2, argv + argc}, [&](sluice::JobSpec& job, sluice::Session& session) {
    job.device_type = at::kPrivateUse1;
    const at::Device device = sluice::DeviceOfRank(job.device_type, session.local_rank());
    // The check's own tensors would hide the peak memory of a small model. The gauge resets that peak.
    SLUICE_RETURN_IF_ERROR(
        sluice::CheckKernelsAtStartUp(session, device, sluice::PrecisionNamed(job.config.train().precision())));
    const sluice::MemoryTracker tracker(device);
    if (const char* bytes = std::getenv("FAKE_GPU_BYTES"))
      sluice::fake_gpu::controls().memory_limit = std::stoll(bytes);
    return argv[1] == std::string_view("train") ? sluice::Train(job, session) : sluice::WriteGradients(job, session);
  });
}
