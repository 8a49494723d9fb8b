#include "sluice/engine/generation/request.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/nn/ops/kv_cache.h"

namespace sluice {
namespace {

int64_t PagesFor(int64_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

absl::Status CheckOptions(const GenerateOptions& options) {
  if (!std::isfinite(options.temperature) || options.temperature < 0)
    return BadInput("the temperature must be finite and not negative, not ", options.temperature);
  if (!(options.top_p >= 0 && options.top_p <= 1)) return BadInput("top_p must be from 0 to 1, not ", options.top_p);
  if (options.top_k < 0) return BadInput("top_k must not be negative");
  if (options.max_running < 1) return BadInput("max_running must be at least 1");
  if (options.cache_bytes.value_or(1) < 1) return BadInput("cache_bytes must be at least 1");
  return absl::OkStatus();
}

absl::Status CheckVocabulary(std::span<const int32_t> tokens, int64_t size) {
  const auto outside = std::ranges::find_if(tokens, [&](int32_t token) { return token < 0 || token >= size; });
  if (outside == tokens.end()) return absl::OkStatus();
  return BadInput("has the token ", *outside, ", which is outside the model's vocabulary of ", size);
}

absl::Status CheckPrompt(const Prompt& prompt, const GenerationRequest& request) {
  if (prompt.tokens.empty()) return BadInput("is empty");
  if (std::ssize(prompt.tokens) > request.limits.max_positions)
    return BadInput("has ", prompt.tokens.size(), " tokens, but the model takes at most ",
                    request.limits.max_positions);
  if (prompt.samples < 1) return BadInput("needs at least one sample");
  if (request.MaxTokens(prompt) < 1) return BadInput("needs a max_tokens of at least 1");
  return CheckVocabulary(prompt.tokens, request.limits.vocabulary_size);
}

}  // namespace

absl::Status GenerationRequest::Check() const {
  SLUICE_RETURN_IF_ERROR(CheckOptions(options));
  if (prompts.empty()) return BadInput("generation needs at least one prompt");
  if (const absl::Status known = CheckVocabulary(options.stop_tokens, limits.vocabulary_size); !known.ok())
    return BadInput("stop_tokens ", known.message());
  int64_t sequences = 0;
  int64_t tokens = 0;
  for (int64_t index = 0; const Prompt& prompt : prompts) {
    if (const absl::Status fits = CheckPrompt(prompt, *this); !fits.ok())
      return BadInput(prompts.size() == 1 ? "the prompt" : absl::StrCat("prompt ", index), " ", fits.message());
    ++index;
    sequences += prompt.samples;
    tokens += std::ssize(prompt.tokens) + prompt.samples * MaxTokens(prompt);
    if (sequences > GenerateOptions::kMaxSequences || tokens > GenerateOptions::kMaxTokens) {
      return BadInput("one call takes at most ", GenerateOptions::kMaxSequences, " sequences, and ",
                      GenerateOptions::kMaxTokens, " tokens in its prompts and its sequences' max_tokens together");
    }
  }
  return absl::OkStatus();
}

uint64_t GenerationRequest::Fingerprint() const {
  uint64_t hash = 0;
  const auto add = [&](auto... numbers) { ((hash = HashNumber(hash, numbers)), ...); };
  add(std::bit_cast<uint64_t>(options.temperature), std::bit_cast<uint64_t>(options.top_p), options.top_k,
      options.adapters, options.max_running, options.cache_bytes.value_or(1) < 1);
  for (const int32_t token : options.stop_tokens) add(token);
  for (int64_t index = 0; const Prompt& prompt : prompts) {
    add(prompt.tokens.size(), prompt.samples, MaxTokens(prompt), SeedOf(index++));
    for (const int32_t token : prompt.tokens) add(token);
  }
  return hash;
}

int64_t GenerationRequest::MaxTokens(const Prompt& prompt) const {
  // The last token is never an input, so it needs no position.
  return std::min(prompt.max_tokens.value_or(options.max_tokens), limits.max_positions - std::ssize(prompt.tokens) + 1);
}

int64_t GenerationRequest::SharedPages(const Prompt& prompt) { return PagesFor(std::ssize(prompt.tokens) - 1); }

int64_t GenerationRequest::OwnPages(const Prompt& prompt) const { return PagesFor(MaxTokens(prompt)); }

uint64_t GenerationRequest::SeedOf(int64_t prompt) const {
  return prompts[prompt].seed.value_or(HashNumber(options.seed, prompt));
}

}  // namespace sluice
