#include "sluice/trainer/planning/devices.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "ATen/Parallel.h"
#include "c10/core/DeviceGuard.h"
#include "sluice/base/host.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/engine/start_up.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/memory_tracker.h"
#include "sluice/trainer/planning/estimate.h"

namespace sluice {

double UsableBytes(double free_bytes) {
  return free_bytes - std::min(0.06 * free_bytes, (1 << 30) + 0.02 * free_bytes);
}

std::vector<double> MemoryByPipelineRank(std::span<const Card> cards, int pipeline) {
  std::vector<double> memory(pipeline, INFINITY);
  for (size_t rank = 0; rank < cards.size(); ++rank) {
    double& least = memory[rank * pipeline / cards.size()];
    least = std::min(least, cards[rank].memory);
  }
  return memory;
}

Card OwnCard(at::Device device, int neighbours) {
  Card card = CardNamed(GpuModelOf(device).name).value_or(NominalCard(device.type(), at::get_num_threads()));
  card.memory = device.is_cpu() ? static_cast<double>(HostMemory::Now().total) / neighbours
                                : UsableBytes(static_cast<double>(ObtainableBytes(device)));
  return card;
}

absl::Status DescribeDevices(const JobSpec& job, Session& session, PipelineOptions& options) {
  const int pipeline = job.mesh.size(Axis::kPipeline);
  // Another model's memory has to be measured. On the CPU that is not worth building its layers twice.
  if (!job.task.shape && (!options.sample || (options.device.is_cpu() && !WantsTimings(options.layout, pipeline))))
    return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const int neighbours, RanksOnHost(session));
  SLUICE_ASSIGN_OR_RETURN(const std::string own, CatchExceptions([&]() -> absl::StatusOr<std::string> {
                            const c10::DeviceGuard on_device(options.device);
                            const double base = BaseBytes(options.device, {options.precision, options.fp32_residual});
                            const Card card = OwnCard(options.device, neighbours);
                            return Json{card.memory,         card.flops, card.memory_bandwidth, card.link_bandwidth,
                                        card.host_bandwidth, base,       HostShare(neighbours)}
                                .dump();
                          }));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all, session.AllGather(own));
  std::vector<Card> cards;
  double base_bytes = 0;
  double host_memory = INFINITY;
  for (const std::string& text : all) {
    const Json numbers = Json::parse(text);
    cards.push_back({"", numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]});
    base_bytes = std::max<double>(base_bytes, numbers[5]);
    host_memory = std::min<double>(host_memory, numbers[6]);
  }
  options.layout.device_memory = MemoryByPipelineRank(cards, pipeline);
  if (!options.device.is_cpu()) options.layout.host_memory = host_memory;
  if (job.task.shape) options.profile = EstimateProfile(job, cards, base_bytes);
  return absl::OkStatus();
}

}  // namespace sluice
