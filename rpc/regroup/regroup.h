// How the workers of a failed generation meet again without their launcher's help.
//
// The first to claim the next generation in the output folder leads it, and the workers that can reach the leader's
// lobby become its members. So after a partition, or when a frozen worker wakes, only one group can go on. The others
// wait, and claim a generation of their own only once the leader's lease has stopped changing.
#ifndef SLUICE_RPC_REGROUP_REGROUP_H_
#define SLUICE_RPC_REGROUP_REGROUP_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "sluice/rpc/regroup/generation_folder.h"
#include "sluice/rpc/session_options.h"

namespace sluice {

// How long a lobby waits for a lost worker before the job goes on without it.
absl::Duration ReplacementWait(const Timeouts& timeouts);

// Whether a leader is renewing the lease of the newest generation. It may watch for a few heartbeat intervals.
bool HasLiveGeneration(const GenerationFolder& folder, const Timeouts& timeouts);

struct RegroupOptions {
  // The folder, the launcher's rank and world size, the network and the timeouts.
  SessionOptions session;
  // The generation that this worker claims if nobody has. Unset for a worker that was not in the one before.
  std::optional<Generation> proposal;
  // A generation has at least `least_ranks`, and a multiple of `multiple`.
  int least_ranks = 1;
  int multiple = 1;
  // How long to keep trying while there are too few workers.
  absl::Duration patience;
  // Returns a hash of the job once this worker is ready to train, and until then nullopt. An error ends Regroup().
  std::function<absl::StatusOr<std::optional<uint64_t>>()> fingerprint;
  // Called over and over, with whether a generation is running in which this worker has no rank.
  std::function<void(bool)> on_wait;
};

// A worker's place in a generation. The leader's keeps the lobby open and the lease alive, so it must outlive the
// session.
class Place {
 public:
  virtual ~Place() = default;

  virtual const Generation& generation() const = 0;
  virtual int world_size() const = 0;
  // Changes the options from those of the launcher's generation to those of this one.
  virtual void Apply(SessionOptions& options) const = 0;
  // True only for the leader, while a new generation would be larger.
  virtual bool CanGrow() const = 0;
};

// Waits until this worker has a place. Returns null if the job has finished without it.
absl::StatusOr<std::unique_ptr<Place>> Regroup(const RegroupOptions& options);

}  // namespace sluice

#endif  // SLUICE_RPC_REGROUP_REGROUP_H_
