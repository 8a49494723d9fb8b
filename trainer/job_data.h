// Opens the data that a config names for a model that takes tokens, and sets its held-out share apart.

#ifndef SLUICE_TRAINER_JOB_DATA_H_
#define SLUICE_TRAINER_JOB_DATA_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/data/dataset.h"
#include "sluice/data/sampler.h"

namespace sluice {

// The keys in a checkpoint's trainer.json that say how the job has read its data.
inline constexpr char kTemplateDateKey[] = "template_date";
inline constexpr char kDefaultResidualKey[] = "default_residual";
inline constexpr char kDefaultPaddingKey[] = "default_padding";

struct JobData {
  struct Model {
    std::filesystem::path tokenizer_folder;
    int64_t vocabulary_size;
    int64_t max_sequence_length;
    // What sets that maximum, for messages.
    std::string limiter;
  };

  // Fills in data.sequence_length. If the config names no data, there are no samples.
  static absl::StatusOr<JobData> Open(LoadedConfig& config, const Model& model);
  // For a task that reads its own samples.
  static absl::StatusOr<JobData> Of(const LoadedConfig& config, const Dataset& samples);

  Dataset training;
  // The evaluation data, which may have no samples.
  Dataset held_out;
  // Empty unless the config has data.mix.
  std::vector<MixShare> mix;
  // Whether any samples are separate examples, which differ in length, and not slices of a token stream.
  bool has_examples = false;
  bool has_chats = false;
  // The tokens with which the assistant stops in the chats.
  std::set<int32_t> stops;
  // The day that the chat template took for today, if it asked. A resumed job keeps it.
  std::string template_date;
  // Whether the job was begun by Sluice 0.1, which always padded.
  bool began_padded = false;
  // Whether the data has something that Sluice 0.1 read in another way.
  bool changed_since_0_1 = false;
  // The values of JobIdentity::data and JobIdentity::data_checksum.
  std::optional<std::string> fingerprint;
  std::optional<std::string> checksum;
  std::vector<std::string> warnings;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_JOB_DATA_H_
