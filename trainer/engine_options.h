// Turns a resolved job into the options of the engine's session and pipeline.

#ifndef SLUICE_TRAINER_ENGINE_OPTIONS_H_
#define SLUICE_TRAINER_ENGINE_OPTIONS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "sluice/rpc/session_options.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

// The part of SessionOptionsOf() that needs neither the model nor the data.
SessionOptions NetworkOptionsOf(const proto::Config& config, const Launch& launch);
SessionOptions SessionOptionsOf(const JobSpec& job, const Launch& launch);

// Collective. Gives this rank its share of the cores, and returns the options to create its pipeline with.
absl::StatusOr<PipelineOptions> PrepareRank(const JobSpec& job, Session& session);

// Returns the microbatch that the layers are timed on: the job's first, or for a language model a synthetic one of the
// largest size. Returns nullopt for a served job that has no data and takes no tokens.
absl::StatusOr<std::optional<Microbatch>> TypicalMicrobatch(const JobSpec& job);

}  // namespace sluice

#endif  // SLUICE_TRAINER_ENGINE_OPTIONS_H_
