// Checks a call of Pipeline::Generate(), and works out what it needs of the cache.

#ifndef SLUICE_ENGINE_GENERATION_REQUEST_H_
#define SLUICE_ENGINE_GENERATION_REQUEST_H_

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "sluice/engine/generate_options.h"
#include "sluice/nn/layer.h"

namespace sluice {

struct GenerationRequest {
  // Returns bad input for an option that is out of range, or a prompt that the model cannot take.
  absl::Status Check() const;
  // Differs between requests that would give other results.
  uint64_t Fingerprint() const;

  // The most new tokens of each of a prompt's samples.
  int64_t MaxTokens(const Prompt& prompt) const;
  // The pages that a prompt's samples share, which hold all its tokens but the last, and the pages of each sample.
  static int64_t SharedPages(const Prompt& prompt);
  int64_t OwnPages(const Prompt& prompt) const;
  uint64_t SeedOf(int64_t prompt) const;

  std::span<const Prompt> prompts;
  const GenerateOptions& options;
  GenerationLimits limits;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_GENERATION_REQUEST_H_
