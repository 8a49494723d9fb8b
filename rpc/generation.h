// A job's history of restarts. Each time that the ranks meet again, they form a new generation.
#ifndef SLUICE_RPC_GENERATION_H_
#define SLUICE_RPC_GENERATION_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

// The environment variable in which a restarted worker gets its Generation::ToText().
inline constexpr char kGenerationVariable[] = "SLUICE_GENERATION";

// The reason of a stop request that ends only the generation, so that the next one can take in more workers.
inline constexpr char kRegroupReason[] = "a worker that came back";

// Returns whether `failure` means that a rank was lost, so that a restart may help. Anything else, such as bad input,
// an exception or a full disk, would only happen again.
inline bool IsRestartable(const absl::Status& failure) {
  return absl::IsAborted(failure) || absl::IsDeadlineExceeded(failure) || absl::IsUnavailable(failure);
}

inline absl::Status Superseded() { return absl::AbortedError("the other workers have begun a new generation"); }

struct Generation {
  static std::optional<Generation> Parse(std::string_view text);
  std::string ToText() const;

  // Returns the generation that follows this one, which ended in `failure` unless that is OK. `was_healthy` says that
  // this one trained for long enough to start the count of restarts again.
  Generation Next(const absl::Status& failure, bool was_healthy) const;

  int64_t number = 1;
  // The restarts that count towards failure.max_restarts.
  int restarts = 0;
  // How many failures the job has had, and the messages of the latest few, from the oldest.
  int64_t failures = 0;
  std::vector<std::string> messages;
  // A number of ranks on which the model did not fit, or 0.
  int too_few_ranks = 0;
  // Whether the workers formed this generation themselves, and not their launcher.
  bool regrouped = false;
};

}  // namespace sluice

#endif  // SLUICE_RPC_GENERATION_H_
