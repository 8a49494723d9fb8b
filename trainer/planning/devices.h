// Gives the planner what the ranks' own devices can hold and do.

#ifndef SLUICE_TRAINER_PLANNING_DEVICES_H_
#define SLUICE_TRAINER_PLANNING_DEVICES_H_

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "sluice/engine/pipeline_options.h"
#include "sluice/rpc/session.h"
#include "sluice/trainer/job_spec.h"
#include "sluice/trainer/planning/cards.h"

namespace sluice {

// Returns how much of a GPU's free memory a plan may use. The rest is for NCCL's buffers and for fragmentation.
double UsableBytes(double free_bytes);

// Returns the least Card::memory on each pipeline rank, given a card for each rank.
std::vector<double> MemoryByPipelineRank(std::span<const Card> cards, int pipeline);

// Returns this process's device, whose Card::memory is what a plan may use. `neighbours` ranks share the host.
Card OwnCard(at::Device device, int neighbours);

// Collective. Sets the default memory limits of `options`, and for a built-in model its profile.
absl::Status DescribeDevices(const JobSpec& job, Session& session, PipelineOptions& options);

}  // namespace sluice

#endif  // SLUICE_TRAINER_PLANNING_DEVICES_H_
