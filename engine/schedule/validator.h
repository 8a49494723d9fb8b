// The checks that every schedule passes before it runs, whoever made it. Failures are bad input.
#ifndef SLUICE_ENGINE_SCHEDULE_VALIDATOR_H_
#define SLUICE_ENGINE_SCHEDULE_VALIDATOR_H_

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "sluice/engine/schedule/schedule.h"
#include "sluice/engine/schedule/transfers.h"

namespace sluice {

// Checks that each stage runs on its own rank and does, for each microbatch, one F and either one B or one I and one W.
// Each kind of action must also run in microbatch order, because bit-identical gradients depend on that order.
absl::Status CheckActions(const Schedule& schedule);

// Proves that the programs finish even if every send and receive is unbuffered and blocks until the peer posts the
// matching call. If they would deadlock, the error gives each rank's blocked instruction.
absl::Status CheckPrograms(const Schedule& schedule, const std::vector<Program>& programs);

// How one data-parallel replica runs a schedule.
struct ReplicaPass {
  bool operator==(const ReplicaPass&) const = default;

  // The actions of any further microbatches are skipped.
  int microbatches = 0;
  bool forward_only = false;
  // For each stage, how many layers run again in the backward pass.
  std::vector<int64_t> recomputed;
};

// Under expert parallelism, F, B, I and recomputation of the stages in `with_experts` block on all-to-alls with the
// same rank of other replicas. Checks that all replicas come to the same ones in the same order. Each group of such
// ranks then advances like a single rank, so that the proof of CheckPrograms() holds for the whole job.
absl::Status CheckAllToAlls(const Schedule& schedule, const std::set<int>& with_experts,
                            std::span<const ReplicaPass> replicas);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_VALIDATOR_H_
