// Samples one token at a time from a built-in language model, for a caller that steers each step itself.
// Pipeline::Generate() runs many whole sequences at once, and is faster.

#ifndef SLUICE_MODELS_GENERATE_H_
#define SLUICE_MODELS_GENERATE_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

struct Sampling {
  // A temperature of 0 means greedy decoding.
  double temperature = 0.7;
  // Nucleus sampling: only the likeliest tokens that together make up this share of the probability are drawn from.
  double top_p = 0.95;
};

// Collective, for a pipeline without data or tensor parallelism. Appends `tokens` to `sequence`, which is an id of the
// caller's choice, and returns the next token on every rank. Rank 0 draws it with the CPU generator `generator`.
// Pipeline::EndSequence() frees the sequence's cache.
absl::StatusOr<int32_t> NextToken(Pipeline& pipeline, int64_t sequence, std::span<const int32_t> tokens,
                                  const Sampling& sampling, const at::Generator& generator);

}  // namespace sluice

#endif  // SLUICE_MODELS_GENERATE_H_
