// The prompts of eval.prompts, which a job completes at each evaluation.

#ifndef SLUICE_TRAINER_EVAL_PROMPTS_H_
#define SLUICE_TRAINER_EVAL_PROMPTS_H_

#include <filesystem>
#include <set>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/config/config.h"
#include "sluice/data/prompts.h"
#include "sluice/engine/pipeline.h"
#include "sluice/trainer/report/reporter.h"

namespace sluice {

struct EvalPrompts {
  // Reads the prompts, and refuses any that `model` cannot complete. `stops` are tokens that end a completion.
  static absl::StatusOr<EvalPrompts> Open(const LoadedConfig& config, const Model& model,
                                          const std::filesystem::path& tokenizer_folder, bool chats,
                                          std::set<int32_t> stops);

  // Collective. Returns nothing if the job has been asked to stop, or with a warning if generation is refused.
  absl::StatusOr<std::vector<TextSample>> Complete(Pipeline& pipeline) const;

  PromptCodec codec;
  std::vector<TextPrompt> texts;
  std::vector<Prompt> prompts;
  GenerateOptions options;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_EVAL_PROMPTS_H_
