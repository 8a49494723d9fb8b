#include "sluice/engine/generation/scheduler.h"

#include <algorithm>
#include <utility>

#include "sluice/base/hash.h"

namespace sluice {

SequenceScheduler::SequenceScheduler(const GenerationRequest& request, Range own, int64_t pages, int lanes)
    : request_(request), lanes_(lanes), prompts_(request.prompts.size()) {
  for (const Prompt& earlier : request.prompts.first(own.start)) first_sequence_ += earlier.samples;
  for (int64_t prompt = own.start; prompt < own.end; ++prompt) {
    for (int sample = 0; sample < request.prompts[prompt].samples; ++sample) sequences_.push_back({prompt, sample});
  }
  for (int64_t page = pages - 1; page > 0; --page) free_pages_.push_back(static_cast<int32_t>(page));
}

SequenceScheduler::Pass SequenceScheduler::Filler() {
  return {.tokens = {0},
          .plan = {.positions = {0}, .slots = {0}, .sequences = {{0, 0, 1}}, .pages = {0}},
          .uniforms = {0, 0}};
}

std::vector<int32_t> SequenceScheduler::TakePages(int64_t count) {
  std::vector<int32_t> pages(free_pages_.rbegin(), free_pages_.rbegin() + count);
  free_pages_.resize(free_pages_.size() - count);
  return pages;
}

void SequenceScheduler::FreePages(std::vector<int32_t>& pages) {
  free_pages_.insert(free_pages_.end(), pages.rbegin(), pages.rend());
  pages = {};
}

void SequenceScheduler::Admit() {
  for (; next_ < std::ssize(sequences_) && running_ < request_.options.max_running; ++running_) {
    Sequence& sequence = sequences_[next_];
    const Prompt& prompt = request_.prompts[sequence.prompt];
    const int64_t shared = sequence.sample == 0 ? GenerationRequest::SharedPages(prompt) : 0;
    if (shared + request_.OwnPages(prompt) > std::ssize(free_pages_)) return;
    if (shared > 0) prompts_[sequence.prompt].pages = TakePages(shared);
    sequence.pages = TakePages(request_.OwnPages(prompt));
    ready_.push_back(next_++);
  }
}

SequenceScheduler::Pass SequenceScheduler::Next() {
  Admit();
  Pass pass;
  PagePlan& plan = pass.plan;
  const auto add = [&](const kernels::PagedAttention::Sequence& place, int32_t position, int32_t token) {
    pass.tokens.push_back(token);
    plan.positions.push_back(position);
    plan.slots.push_back(place.Slot(plan.pages.data(), position));
  };
  // An equal share for each lane keeps all stages busy.
  for (; !ready_.empty() && std::ssize(pass.sequences) * lanes_ < running_; ready_.pop_front()) {
    const Sequence& sequence = sequences_[ready_.front()];
    SharedPrompt& shared = prompts_[sequence.prompt];
    if (!shared.is_cached && std::ssize(pass.tokens) >= kPrefillTokens) break;
    const std::vector<int32_t>& prompt = request_.prompts[sequence.prompt].tokens;
    const auto prefix = static_cast<int32_t>(prompt.size() - 1);
    const auto generated = static_cast<int32_t>(sequence.completion.tokens.size());
    plan.sequences.push_back({static_cast<int32_t>(plan.pages.size()), prefix, prefix + 1 + generated});
    plan.pages.insert(plan.pages.end(), shared.pages.begin(), shared.pages.end());
    plan.pages.insert(plan.pages.end(), sequence.pages.begin(), sequence.pages.begin() + generated / kPageTokens + 1);
    pass.sequences.push_back(ready_.front());
    if (std::exchange(shared.is_cached, true) || prefix == 0) continue;
    plan.prompt_lengths.push_back(prefix);
    for (int32_t position = 0; position < prefix; ++position) add(plan.sequences.back(), position, prompt[position]);
  }
  for (size_t i = 0; i < pass.sequences.size(); ++i) {
    const Sequence& sequence = sequences_[pass.sequences[i]];
    const std::vector<int32_t>& own = sequence.completion.tokens;
    add(plan.sequences[i], plan.sequences[i].length - 1,
        own.empty() ? request_.prompts[sequence.prompt].tokens.back() : own.back());
    const uint64_t key = HashNumber(HashNumber(request_.SeedOf(sequence.prompt), sequence.sample), own.size());
    for (const int level : {0, 1}) pass.uniforms.push_back(static_cast<double>(HashNumber(key, level) >> 24) * 0x1p-40);
  }
  return pass;
}

void SequenceScheduler::Finish(const Pass& pass, const at::Tensor& drawn) {
  const GenerateOptions& options = request_.options;
  const auto numbers = drawn.accessor<double, 2>();
  for (int64_t row = std::ssize(pass.sequences) - 1; row >= 0; --row) {
    const int64_t index = pass.sequences[row];
    Sequence& sequence = sequences_[index];
    Completion& completion = sequence.completion;
    const int32_t token = completion.tokens.emplace_back(static_cast<int32_t>(numbers[row][0]));
    completion.log_probabilities.push_back(static_cast<float>(numbers[row][1]));
    completion.stopped = std::ranges::count(options.stop_tokens, token) > 0;
    if (options.on_token) options.on_token(first_sequence_ + index, token);
    const Prompt& prompt = request_.prompts[sequence.prompt];
    if (!completion.stopped && std::ssize(completion.tokens) < request_.MaxTokens(prompt)) {
      ready_.push_front(index);
      continue;
    }
    --running_;
    FreePages(sequence.pages);
    if (SharedPrompt& shared = prompts_[sequence.prompt]; ++shared.ended == prompt.samples) FreePages(shared.pages);
  }
}

std::vector<Completion> SequenceScheduler::TakeCompletions() {
  std::vector<Completion> completions;
  completions.reserve(sequences_.size());
  for (Sequence& sequence : sequences_) completions.push_back(std::move(sequence.completion));
  return completions;
}

}  // namespace sluice
