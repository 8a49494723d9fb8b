// Decides how a job's steps are divided into microbatches.

#ifndef SLUICE_TRAINER_BATCHING_H_
#define SLUICE_TRAINER_BATCHING_H_

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/data/data_source.h"
#include "sluice/models/model_shape.h"
#include "sluice/trainer/job_task.h"

namespace sluice {

// Returns the training batches, following data.padding and schedule.microbatch_tokens. Fills in what ResolveSizes()
// does.
absl::StatusOr<DataSource> ResolveBatches(LoadedConfig& config, const JobTask& task);

// Return the shape that no microbatch of a language model's job exceeds, and the mean shape.
MicrobatchShape LargestMicrobatch(const JobTask& task, const DataSource& data);
MicrobatchShape MeanMicrobatch(const JobTask& task, const DataSource& data);

// Returns the mean number of tokens in a step, without padding.
double MeanStepTokens(const JobTask& task, const DataSource& data);

}  // namespace sluice

#endif  // SLUICE_TRAINER_BATCHING_H_
