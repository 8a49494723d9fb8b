// `sluice generate`: samples from a model.

#ifndef SLUICE_CLI_GENERATE_H_
#define SLUICE_CLI_GENERATE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

struct GenerateFlags {
  // A model's or an adapter's folder, a hub name, a job's config or output folder, or a checkpoint.
  std::string model;
  std::string prompt;
  // A file of prompts, in place of `prompt`.
  std::string prompts;
  // Reads the user's turns from the standard input.
  bool chat = false;
  std::string system;
  // Continues the prompt as plain text, even if the model has a chat template.
  bool raw = false;
  std::string tokenizer = "auto";
  std::string device = "auto";
  int64_t max_tokens = 100;
  double temperature = 0.7;
  double top_p = 0.95;
  int64_t top_k = 0;
  uint64_t seed = 1;
  int samples = 1;
  // Tokens that end a completion, by their text.
  std::vector<std::string> stops;
  // Prints a line of JSON for each completion, as is always done for several.
  bool json = false;
  // What follows the model on the command line: the prompt, unless `prompt` is set, and then settings such as
  // "parallel.pipeline=3".
  std::vector<std::string> arguments;
  // The folder in which the workers of a pipeline rendezvous. It is set only in those workers.
  std::string folder;
};

absl::Status Generate(GenerateFlags flags);

}  // namespace sluice

#endif  // SLUICE_CLI_GENERATE_H_
