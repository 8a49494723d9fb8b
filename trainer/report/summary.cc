#include "sluice/trainer/report/summary.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "sluice/base/text.h"

namespace sluice {
namespace {

// The idle fraction, or the difference between ranks' idle fractions, above which the summary gives advice.
constexpr double kNotable = 0.2;
constexpr size_t kMostRows = 16;

}  // namespace

absl::Status Summary::Report(const StepMetrics& metrics) {
  if (++steps_ <= 2) {
    ms_ = tokens_ = 0;
    idle_ms_.assign(metrics.idle_fraction.size(), 0);
  }
  ms_ += metrics.step_ms;
  tokens_ += static_cast<double>(metrics.tokens);
  for (size_t rank = 0; rank < idle_ms_.size(); ++rank) idle_ms_[rank] += metrics.idle_fraction[rank] * metrics.step_ms;
  peak_memory_bytes_ = metrics.peak_memory_bytes;
  return absl::OkStatus();
}

void Summary::Finish() {
  if (idle_ms_.empty()) return;
  std::string text = absl::StrFormat("%s at %.0f %s/s\n  rank  idle  peak memory\n", Count(steps_, "step"),
                                     1000 * tokens_ / ms_, unit_);
  for (size_t rank = 0; rank < std::min(kMostRows, idle_ms_.size()); ++rank) {
    absl::StrAppendFormat(&text, "  %4d  %3.0f%%  %11s\n", rank, 100 * idle_ms_[rank] / ms_,
                          FormatBytes(static_cast<double>(peak_memory_bytes_[rank])));
  }
  if (idle_ms_.size() > kMostRows) text += "  metrics.jsonl has the other ranks\n";
  out_ << text << Advice() << std::flush;
}

std::string Summary::Advice() const {
  if (idle_ms_.size() < 2) return "";
  const auto [least, most] = std::ranges::minmax_element(idle_ms_);
  if (oversubscribed_ && *most / ms_ > kNotable)
    return "The ranks on this host have more threads than it has cores. Use fewer ranks, or lower train.threads.\n";
  if ((*most - *least) / ms_ > kNotable) {
    const int64_t rank = least - idle_ms_.begin();
    const int64_t place = rank * (std::ranges::max(plan_.layout.family.stage_ranks) + 1) / std::ssize(idle_ms_);
    std::vector<int> stages;
    for (int stage = 0; stage < plan_.layout.stages(); ++stage) {
      if (plan_.layout.RankOfStage(stage) == place) stages.push_back(stage);
    }
    return absl::StrFormat(
        "Rank %d is the bottleneck. Move layers out of its stages (%s) with parallel.split, which is now [%s], or "
        "%s.\n",
        rank, absl::StrJoin(stages, " and "), absl::StrJoin(plan_.layout.split, ", "),
        plan_.measured ? "check whether its device is slower or shared" : "let schedule.kind=auto time the layers");
  }
  if (*least / ms_ < kNotable) return "";
  return plan_.bubble > kNotable
             ? "All ranks wait for the pipeline to fill and drain. Raise schedule.microbatches, and "
               "train.batch_size with it.\n"
             : "All ranks are idle for longer than the pipeline bubble accounts for. Try larger microbatches, or check "
               "the links with `sluice bench comm`.\n";
}

}  // namespace sluice
