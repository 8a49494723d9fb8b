#include "sluice/engine/start_up.h"

#include <algorithm>
#include <utility>

#include "absl/strings/strip.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/engine/local_model.h"
#include "sluice/engine/planner/planner.h"

namespace sluice {
namespace {

// Compares the ranks' options that decide which messages are sent.
absl::Status CheckAgreement(Session& session, const PipelineOptions& options) {
  const std::string own = absl::StrCat(
      "data ", options.data, ", tensor ", options.tensor,
      options.expert == 1 ? "" : absl::StrCat(", expert ", options.expert), ", buckets of ", options.bucket_bytes,
      " bytes, a plan for ", options.microbatches, " microbatches", options.sample ? " and a sample" : "",
      options.optimizer.shard ? ", shard" : "", options.optimizer.torch ? ", a torch::optim optimizer" : "",
      options.optimizer.external ? ", an optimizer of its own" : "", options.load ? ", a loader" : "", ", seed ",
      options.seed, ", ", c10::toString(options.precision), options.fp32_residual ? ", an fp32 residual stream" : "",
      options.communication.deterministic ? ", deterministic" : "", options.communication.check ? ", check" : "");
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all, session.AllGather(own));
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] != all[0]) return BadInput("rank ", rank, " has ", all[rank], ", but rank 0 has ", all[0]);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Mesh> CheckPipelineOptions(Session& session, const Model& model, const PipelineOptions& options) {
  SLUICE_RETURN_IF_ERROR(options.optimizer.Check());
  if (const at::ScalarType type = options.precision; type != at::kFloat && type != at::kBFloat16 && type != at::kHalf)
    return BadInput("the precision must be Float, BFloat16 or Half, not ", c10::toString(type));
  SLUICE_RETURN_IF_ERROR(CheckAgreement(session, options));
  SLUICE_ASSIGN_OR_RETURN(Mesh mesh, Mesh::Make(session.world_size(), options.data, options.tensor));
  SLUICE_RETURN_IF_ERROR(mesh.SpreadExperts(options.expert));
  if (options.expert > 1 && options.optimizer.external)
    return BadInput("expert parallelism cannot use an external optimizer");
  SLUICE_RETURN_IF_ERROR(CheckModel(model));
  SLUICE_RETURN_IF_ERROR(CheckLayoutOptions(options.layout, static_cast<int>(model.layers.size()),
                                            mesh.size(Axis::kPipeline), options.microbatches));
  return mesh;
}

absl::StatusOr<Plan> ChoosePlan(const MeshGroups& groups, const Model& model, const PipelineOptions& options) {
  LayoutOptions layout = options.layout;
  const bool limited = layout.memory_limit || !layout.device_memory.empty();
  if (limited && !options.sample && !options.profile) return BadInput("a memory limit needs a sample microbatch");
  if ((options.optimizer.torch || options.optimizer.external) &&
      std::exchange(layout.offload_optimizer, false) == true && !options.device.is_cpu())
    return BadInput("optimizer offload needs the built-in AdamW or SGD");
  ModelProfile profile = options.profile.value_or(EstimateLayers(model));
  if (!options.profile && !options.device.is_cpu()) profile.host_bandwidth = kHostBandwidth;
  if (options.profile && profile.layers.size() != model.layers.size())
    return BadInput("the profile needs costs for each of the model's layers");
  const int ranks = groups.pipeline->size();
  const bool times = options.profile ? ranks > 1 && WantsTimings(layout, ranks) && CanProbe(profile, layout)
                                     : limited || WantsTimings(layout, ranks);
  if (options.sample && times) {
    SLUICE_ASSIGN_OR_RETURN(ModelProfile measured,
                            MeasureLayers(groups, model, *options.sample, options.optimizer, options.data,
                                          {options.precision, options.fp32_residual}));
    if (options.device.is_cpu() || options.communication.deterministic)
      measured.AddOrderedReduction(options.data, static_cast<double>(options.bucket_bytes));
    profile = options.profile ? WithTimesOf(measured, *options.profile) : measured;
  }
  groups.world->communicator().session().Work("the planning");
  SLUICE_ASSIGN_OR_RETURN(std::vector<Plan> plans,
                          MakePlans(profile, groups.pipeline->size(), options.microbatches, layout));
  return std::move(plans[0]);
}

absl::StatusOr<int> RanksOnHost(Session& session) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, session.AllGather(HostName()));
  return static_cast<int>(std::ranges::count(hosts, hosts[session.rank()]));
}

double HostShare(int neighbours) { return 0.8 * static_cast<double>(HostMemory::Now().available) / neighbours; }

double SpareHostBytes(const MeshGroups& groups, const Plan& plan, int neighbours) {
  const double share = HostShare(neighbours);
  if (!groups.world->device().is_cpu() || plan.memory_limits.empty()) return share;
  const int rank = groups.pipeline->rank();
  return std::min(share, plan.memory_limits[rank] / (1 + MemoryMargin(/*on_cpu=*/true)) - plan.peak_memory[rank]);
}

absl::Status WithRemedies(const absl::Status& failure, const PipelineOptions& options, bool in_pass) {
  if (!absl::IsResourceExhausted(failure)) return failure;
  const std::string remedies =
      in_pass ? absl::StrCat("cut the batch into more microbatches, ",
                             options.layout.recompute == true ? "" : "turn on recompute, ", "lower max_outstanding, ")
              : "";
  return absl::ResourceExhaustedError(
      absl::StrCat(absl::StripSuffix(failure.message(), "."), ". To need less memory, ", remedies,
                   "set memory_limit for the planner, give this rank fewer layers in the split, or use more ranks"));
}

}  // namespace sluice
