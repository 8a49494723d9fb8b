// Pipeline::Generate(): sizes the cache for a request, runs it, and shares the results.

#ifndef SLUICE_ENGINE_GENERATION_GENERATOR_H_
#define SLUICE_ENGINE_GENERATION_GENERATOR_H_

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/generation/ring.h"
#include "sluice/engine/local_model.h"
#include "sluice/engine/planner/plan.h"

namespace sluice {

class Generator {
 public:
  // The references must outlive this object.
  Generator(const MeshGroups& groups, const Plan& plan, LocalModel& local, GenerationLimits limits, int ranks_on_host)
      : groups_(groups), plan_(plan), local_(local), limits_(limits), ranks_on_host_(ranks_on_host) {}

  // Collective. The outer status is a failure of the job. The inner one is a refusal, which is the same on all ranks.
  absl::StatusOr<absl::StatusOr<std::vector<Completion>>> Run(std::span<const Prompt> prompts,
                                                              const GenerateOptions& given);

 private:
  absl::StatusOr<std::vector<Completion>> RunRing(const GenerationRequest& request, Range own, int64_t pages);
  // Returns the pages of the cache for the prompts in `own`, given the most that this rank has room for.
  absl::StatusOr<int64_t> ChoosePages(const GenerationRequest& request, Range own, int64_t room) const;
  // Returns the pages that this rank has memory for, with each number of running sequences.
  std::vector<int64_t> RoomFor(const GenerationRequest& request, std::span<const int64_t> concurrencies) const;
  void Resize(int64_t pages);

  const MeshGroups& groups_;
  const Plan& plan_;
  LocalModel& local_;
  const GenerationLimits limits_;
  const int ranks_on_host_;
  // By stage.
  std::map<int, KvCache> caches_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_GENERATION_GENERATOR_H_
