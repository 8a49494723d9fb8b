#include "sluice/engine/planner/savings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace sluice {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

// Returns the length of segment that needs the least memory: longer segments keep fewer inputs for each microbatch in
// flight, but hold more while they run.
int SegmentFor(std::span<const LayerProfile> layers, int in_flight) {
  double outputs = 0;
  double held = 0;
  for (const LayerProfile& layer : layers) {
    outputs += layer.output_bytes;
    held += layer.held;
  }
  const auto count = static_cast<double>(layers.size());
  return held == 0
             ? 1
             : static_cast<int>(std::clamp(std::round(std::sqrt(in_flight * count * outputs / held)), 1.0, count));
}

}  // namespace

SavingsChooser::SavingsChooser(const ModelProfile& profile, const std::vector<int>& stage_ranks,
                               const LayoutOptions& options)
    : profile_(profile), stage_ranks_(stage_ranks), options_(options), limits_(options.device_memory) {
  if (options.memory_limit || limits_.empty())
    limits_.assign(std::ranges::max(stage_ranks) + 1, options.memory_limit.value_or(kUnlimited));
  for (double& limit : limits_) limit *= (1 + 1e-9) / (1 + profile.margin);
  const auto allows = [&](std::optional<bool> option, bool value) {
    return profile.host_bandwidth == 0 ? !value : option.value_or(value) == value;
  };
  for (const bool optimizer : {false, true}) {
    for (const bool activations : {false, true}) {
      if (allows(options.offload_activations, activations) && allows(options.offload_optimizer, optimizer))
        choices_.push_back({activations, optimizer, options.recompute == true ? 1.0 : 0.0});
    }
  }
}

MemorySavings SavingsChooser::Apply(std::span<const int> split, std::span<const int> in_flight,
                                    std::span<const Choice> by_rank) const {
  MemorySavings savings = MemorySavings::None(split.size(), by_rank.size());
  for (size_t stage = 0, first = 0; stage < split.size(); first += split[stage++]) {
    const Choice& choice = by_rank[stage_ranks_[stage]];
    savings.offload_activations[stage] = choice.offload_activations;
    savings.offload_optimizer[stage_ranks_[stage]] = choice.offload_optimizer;
    const auto count = static_cast<int>(std::ceil(choice.recomputed * split[stage]));
    if (count == 0) continue;
    savings.recompute[stage] =
        profile_.opaque_stages
            ? Recomputation{split[stage], split[stage]}
            : Recomputation{count, SegmentFor(std::span(profile_.layers).subspan(first, count), in_flight[stage])};
  }
  return savings;
}

MemorySavings SavingsChooser::Least(std::span<const int> split, std::span<const int> in_flight) const {
  return Apply(split, in_flight, std::vector(limits_.size(), choices_.front()));
}

MemorySavings SavingsChooser::Most(std::span<const int> split, std::span<const int> in_flight) const {
  Choice most = choices_.back();
  most.recomputed = options_.recompute == false ? 0 : 1;
  return Apply(split, in_flight, std::vector(limits_.size(), most));
}

std::vector<double> SavingsChooser::HostBytes(const StageCosts& costs, std::span<const int> in_flight) const {
  std::vector<double> bytes = costs.offloaded_state;
  // LibTorch rounds each pinned buffer up to a power of two.
  for (size_t stage = 0; stage < stage_ranks_.size(); ++stage)
    bytes[stage_ranks_[stage]] += 2 * in_flight[stage] * costs.memory.stages[stage].offloaded;
  return bytes;
}

MemorySavings SavingsChooser::For(std::span<const int> split, const Schedule& schedule) const {
  const std::vector<int> in_flight = PeakOutstandingByStage(schedule);
  const size_t ranks = limits_.size();
  std::vector best(ranks, choices_.front());
  // For each rank, how far its best choice is over the limit, and then its time.
  std::vector scores(ranks, std::pair(kUnlimited, kUnlimited));
  // Tries a choice for every rank at once, and returns which ranks are within their device's limit.
  const auto consider = [&](const std::vector<Choice>& choices) {
    const StageCosts costs = profile_.CostsWith(stage_ranks_, split, Apply(split, in_flight, choices));
    const std::vector<double> peaks = PeakMemory(schedule, costs.memory);
    const std::vector<double> host = HostBytes(costs, in_flight);
    std::vector<double> times = costs.steps;
    for (int index = 0; const Costs::Stage& stage : costs.times.stages)
      times[stage_ranks_[index++]] += schedule.microbatches * (stage.forward + stage.input_grad + stage.weight_grad);
    std::vector<bool> fits(ranks);
    for (size_t rank = 0; rank < ranks; ++rank) {
      fits[rank] = peaks[rank] <= limits_[rank];
      const bool crowds_host = host[rank] > options_.host_memory.value_or(kUnlimited);
      const std::pair score(crowds_host ? kUnlimited : std::max(0.0, peaks[rank] - limits_[rank]), times[rank]);
      if (score >= scores[rank]) continue;
      scores[rank] = score;
      best[rank] = choices[rank];
    }
    return fits;
  };
  for (const Choice& offload : choices_) {
    std::vector choices(ranks, offload);
    if (std::ranges::count(consider(choices), false) == 0 && &offload == &choices_.front()) break;
    if (options_.recompute) continue;
    for (Choice& choice : choices) choice.recomputed = 1;
    if (std::ranges::count(consider(choices), true) == 0) continue;
    // A binary search for the least share that fits.
    std::vector<bool> fits(ranks, true);
    for (int parts = 1; parts <= std::ranges::max(split); parts *= 2) {
      const double move = 0.5 / parts;
      for (size_t rank = 0; rank < ranks; ++rank)
        choices[rank].recomputed = std::min(1.0, choices[rank].recomputed + (fits[rank] ? -move : move));
      fits = consider(choices);
    }
  }
  return Apply(split, in_flight, best);
}

}  // namespace sluice
