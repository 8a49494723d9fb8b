// The three ways in which `sluice generate` uses a pipeline. All are collective, and only rank 0 prints.

#ifndef SLUICE_CLI_COMPLETIONS_H_
#define SLUICE_CLI_COMPLETIONS_H_

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "sluice/data/prompts.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

struct Completer {
  // Prints one completion as it is generated, and returns its text.
  absl::StatusOr<std::string> Stream(const std::vector<int32_t>& tokens, uint64_t seed) const;
  // Prints a line of JSON for each of `samples` completions of each prompt, in order.
  absl::Status PrintAll(std::span<const TextPrompt> prompts, int samples) const;
  // Answers each line of rank 0's standard input, until that ends. `first`, unless it is empty, comes before them.
  absl::Status Converse(std::string first) const;

  Pipeline& pipeline;
  const PromptCodec& codec;
  GenerateOptions options;
  // The most positions that the model takes.
  int64_t max_positions;
};

}  // namespace sluice

#endif  // SLUICE_CLI_COMPLETIONS_H_
