#include "sluice/engine/start_up.h"

#include "sluice/base/status.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/engine/local_model.h"
#include "sluice/engine/planner/planner.h"

namespace sluice {
namespace {

// Compares the ranks' options that decide which messages are sent.
absl::Status CheckAgreement(Session& session, const PipelineOptions& options) {
  const std::string own = absl::StrCat(
      "data ", options.data, ", tensor ", options.tensor, ", buckets of ", options.bucket_bytes, " bytes, a plan for ",
      options.microbatches, " microbatches", options.sample ? " and a sample" : "",
      options.optimizer.shard ? ", shard" : "", options.optimizer.torch ? ", a torch::optim optimizer" : "",
      options.load ? ", a loader" : "", ", seed ", options.seed, ", ", c10::toString(options.precision),
      options.fp32_residual ? ", an fp32 residual stream" : "",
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
  SLUICE_RETURN_IF_ERROR(CheckModel(model));
  SLUICE_RETURN_IF_ERROR(CheckLayoutOptions(options.layout, static_cast<int>(model.layers.size()),
                                            mesh.size(Axis::kPipeline), options.microbatches));
  return mesh;
}

absl::StatusOr<Plan> ChoosePlan(const MeshGroups& groups, const Model& model, const PipelineOptions& options) {
  const LayoutOptions& layout = options.layout;
  if (layout.memory_limit && !options.sample) return BadInput("a memory limit needs a sample microbatch");
  ModelProfile profile = EstimateLayers(model);
  if (options.sample && WantsTimings(layout, groups.pipeline->size())) {
    SLUICE_ASSIGN_OR_RETURN(profile, MeasureLayers(groups, model, *options.sample, options.optimizer, options.data,
                                                   {options.precision, options.fp32_residual}));
  }
  groups.world->communicator().session().Work("the planning");
  SLUICE_ASSIGN_OR_RETURN(std::vector<Plan> plans,
                          MakePlans(profile, groups.pipeline->size(), options.microbatches, layout));
  return std::move(plans[0]);
}

}  // namespace sluice
