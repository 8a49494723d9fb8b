// What a worker does to outlive a failed generation of its job: it starts its own program again, and meets the other
// workers anew. A new process is the only cure for a poisoned CUDA context or an NCCL abort that hangs, and keeping its
// id hides the restart from the launcher.

#ifndef SLUICE_CLI_RECOVERY_H_
#define SLUICE_CLI_RECOVERY_H_

#include <sched.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/rpc/regroup/regroup.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Returns what an earlier process of this worker, or `sluice run`, has handed on.
std::optional<Generation> InheritedGeneration();

class WorkerRecovery {
 public:
  // Construct it before the process changes its CPU affinity.
  WorkerRecovery(const LoadedConfig& config, Launch launch);

  // Whether the workers form this generation themselves, so that this one must call Regroup() before it joins.
  bool regroups() const { return regroups_; }
  // Returns false if the job has finished without this worker. The arguments are those of RegroupOptions.
  absl::StatusOr<bool> Regroup(std::function<absl::StatusOr<std::optional<uint64_t>>()> fingerprint,
                               std::function<void(bool)> on_wait);
  bool has_place() const { return place_ != nullptr; }
  int world_size() const { return place_ == nullptr ? options_.launch.world_size : place_->world_size(); }

  // Makes `options` those of this generation.
  void Apply(SessionOptions& options);
  // Collective, once the session has been joined.
  absl::Status OnJoined(Session& session);
  // Starts the count of restarts again.
  void OnHealthy();
  // Tells a rank that was lost just as the job ended that the job is over, with `outcome`.
  void CloseJob(const absl::Status& outcome) const;
  bool CanGrow() const { return place_ != nullptr && place_->CanGrow(); }

  // Starts the next generation in place of this process, if `outcome` calls for one. Otherwise returns `outcome`.
  // Thread-safe.
  absl::Status End(const absl::Status& outcome);

 private:
  bool IsSuperseded() const;
  bool HasRestartsLeft() const;
  absl::Status Restart(const Generation& next);

  const proto::Config config_;
  // The folder, the launcher's rank and world size, the network and the timeouts.
  const SessionOptions options_;
  const GenerationFolder folder_;
  // Whether `sluice run` or torchrun restarts the workers.
  const bool supervised_;
  const std::vector<int> inherited_descriptors_;
  cpu_set_t cores_;
  const std::optional<Generation> inherited_;
  Generation generation_;
  bool regroups_ = false;
  std::unique_ptr<Place> place_;
  // Whether the ranks are known to share the output folder, without which they cannot meet again.
  std::atomic<bool> shares_folder_ = false;
  std::atomic<bool> healthy_ = false;
  std::atomic<int> local_rank_ = -1;
};

}  // namespace sluice

#endif  // SLUICE_CLI_RECOVERY_H_
