#include "sluice/tests/gpu_check/kernel_profile.h"

#include <algorithm>
#include <iostream>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "sluice/base/status.h"
#include "sluice/trainer/engine_options.h"
#include "torch/csrc/autograd/profiler_kineto.h"

namespace sluice {
namespace {

namespace profiler = torch::autograd::profiler;

struct Row {
  double ms = 0;
  int calls = 0;
};

void Print(const std::vector<profiler::KinetoEvent>& events, at::DeviceType device) {
  std::map<std::string, Row> by_name;
  Row all;
  uint64_t start = std::numeric_limits<uint64_t>::max();
  uint64_t end = 0;
  for (const profiler::KinetoEvent& event : events) {
    if (event.deviceType() != device) continue;
    const double ms = static_cast<double>(event.durationNs()) / 1e6;
    Row& row = by_name[event.name()];
    row = {row.ms + ms, row.calls + 1};
    all = {all.ms + ms, all.calls + 1};
    start = std::min(start, event.startNs());
    end = std::max(end, event.endNs());
  }
  std::vector<std::pair<std::string, Row>> rows(by_name.begin(), by_name.end());
  std::ranges::sort(rows, std::greater(), [](const auto& entry) { return entry.second.ms; });
  rows.insert(rows.begin(), {"all together", all});
  const double total = static_cast<double>(end - start) / 1e6;
  for (const auto& [name, row] : rows)
    std::cout << absl::StrFormat("%5.1f%% %9.2f ms %6d calls  %.100s\n", 100 * row.ms / total, row.ms, row.calls, name);
}

}  // namespace

absl::Status ProfileKernels(const JobSpec& job, Session& session) {
  SLUICE_ASSIGN_OR_RETURN(const PipelineOptions options, PrepareRank(job, session));
  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, Pipeline::Create(session, job.task.model, options));
  SLUICE_ASSIGN_OR_RETURN(const Batch batch, job.data.ReadReplicaBatch(0, *pipeline));
  const auto step = [&] {
    SLUICE_RETURN_IF_ERROR(pipeline->ForwardBackward(batch));
    return pipeline->Step().status();
  };
  for (int warm_up = 0; warm_up < 2; ++warm_up) SLUICE_RETURN_IF_ERROR(step());
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  const std::set activities = {options.device.is_cpu() ? profiler::ActivityType::CPU : profiler::ActivityType::CUDA};
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
  SLUICE_RETURN_IF_ERROR(step());
  Print(profiler::disableProfiler()->events(), options.device.type());
  return session.Leave();
}

}  // namespace sluice
