// Continuous batching: decides which sequences make up each pass, and which pages of the cache they have.

#ifndef SLUICE_ENGINE_GENERATION_SCHEDULER_H_
#define SLUICE_ENGINE_GENERATION_SCHEDULER_H_

#include <cstdint>
#include <deque>
#include <vector>

#include "sluice/comm/sharding/shard_spec.h"
#include "sluice/engine/generation/request.h"
#include "sluice/nn/ops/kv_cache.h"

namespace sluice {

// A pass takes no further prompt once it has this many prompt tokens.
inline constexpr int64_t kPrefillTokens = 1024;

// Sequences start in order. One starts only when the cache has pages for all that it may generate, so none runs out of
// memory later. Passes must reach every stage in the order in which they were made.
class SequenceScheduler {
 public:
  struct Pass {
    std::vector<int64_t> tokens;
    PagePlan plan;
    // For each decoded token: its sequence, and two uniform random numbers.
    std::vector<int64_t> sequences;
    std::vector<double> uniforms;
  };

  // Runs the prompts in `own`, in `lanes` passes at a time. `pages` must hold any one sample with its prompt, and one
  // more page, which is that of Filler().
  SequenceScheduler(const GenerationRequest& request, Range own, int64_t pages, int lanes);

  // Returns a pass of one token that belongs to no sequence.
  static Pass Filler();

  bool done() const { return running_ == 0 && next_ == std::ssize(sequences_); }
  // Returns the next pass. It has no tokens if all sequences that have room are in other passes.
  Pass Next();
  // Takes DrawTokens() of a pass, on the CPU.
  void Finish(const Pass& pass, const at::Tensor& drawn);
  std::vector<Completion> TakeCompletions();

 private:
  struct SharedPrompt {
    std::vector<int32_t> pages;
    bool is_cached = false;
    int ended = 0;
  };

  struct Sequence {
    int64_t prompt;
    int sample;
    std::vector<int32_t> pages;
    Completion completion;
  };

  void Admit();
  std::vector<int32_t> TakePages(int64_t count);
  void FreePages(std::vector<int32_t>& pages);

  const GenerationRequest& request_;
  const int lanes_;
  // The index, among all replicas' sequences, of the first of `sequences_`.
  int64_t first_sequence_ = 0;
  std::vector<SharedPrompt> prompts_;
  std::vector<Sequence> sequences_;
  std::vector<int32_t> free_pages_;
  // The first sequence that has not started, the number that have started and not ended, and those of them in no pass.
  int64_t next_ = 0;
  int64_t running_ = 0;
  std::deque<int64_t> ready_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_GENERATION_SCHEDULER_H_
