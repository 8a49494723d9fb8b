// The arguments and the results of Pipeline::Generate().

#ifndef SLUICE_ENGINE_GENERATE_OPTIONS_H_
#define SLUICE_ENGINE_GENERATE_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace sluice {

struct Prompt {
  std::vector<int32_t> tokens;
  // How many sequences to draw. They share one pass over the prompt, and its pages of the cache.
  int samples = 1;
  // A sample's random numbers depend only on this seed and on its place among the prompt's samples. If it is unset, it
  // follows from GenerateOptions::seed and the prompt's place in the call.
  std::optional<uint64_t> seed;
  // Replaces GenerateOptions::max_tokens.
  std::optional<int64_t> max_tokens;
};

struct GenerateOptions {
  // The limits of one call: on its sequences, and on their prompts' and their own tokens together.
  static constexpr int64_t kMaxSequences = 1 << 16;
  static constexpr int64_t kMaxTokens = 1 << 24;

  // The most new tokens of a sequence. It also ends at the model's last position.
  int64_t max_tokens = 100;
  // 0 means greedy decoding.
  double temperature = 1;
  // Draws only from the `top_k` likeliest tokens, unless that is 0, and of those from the likeliest that make up the
  // share `top_p`. Tokens that are as likely as the last of them are kept too.
  int64_t top_k = 0;
  double top_p = 1;
  // A sequence ends with any of these.
  std::vector<int32_t> stop_tokens;
  uint64_t seed = 1;
  // False leaves out the model's LoRA adapter.
  bool adapters = true;
  // The most sequences that run at a time in one data-parallel replica, and the most memory of each rank's cache, which
  // is otherwise what the rank has to spare. Sequences beyond either wait for others to end.
  int64_t max_running = 256;
  std::optional<int64_t> cache_bytes;
  // Called with each new token and the index of its sequence among the results. Only a rank that needs inputs calls it,
  // for its own replica's sequences.
  std::function<void(int64_t sequence, int32_t token)> on_token;
};

struct Completion {
  // The new tokens, including any stop token.
  std::vector<int32_t> tokens;
  // Each token's log-probability as a training pass gives it, which the temperature, top-k and top-p do not change.
  std::vector<float> log_probabilities;
  // Whether it ended with a stop token, and not at a limit on its length.
  bool stopped = false;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_GENERATE_OPTIONS_H_
