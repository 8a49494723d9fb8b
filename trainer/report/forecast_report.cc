#include "sluice/trainer/report/forecast_report.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "sluice/base/json.h"
#include "sluice/base/text.h"

namespace sluice {
namespace {

// The number of ranks that share one pipeline rank's layers.
size_t CopiesOf(const Forecast& forecast) { return forecast.cards.size() / forecast.plan().peak_memory.size(); }

std::optional<double> RunSeconds(const Forecast& forecast) {
  const proto::TrainConfig& train = forecast.job.config.train();
  if (!train.has_steps() || !forecast.plan().fits) return std::nullopt;
  return static_cast<double>(train.steps()) * forecast.plan().step_time / 1e3;
}

std::string MemoryTable(const Forecast& forecast) {
  const Plan& plan = forecast.plan();
  const size_t copies = CopiesOf(forecast);
  constexpr char kRow[] = "%-7s %-12s %10s %10s %10s %11s %10s %10s %10s\n";
  std::string text = absl::StrFormat(kRow, "rank", "device", "weights", "gradients", "optimizer", "activations",
                                     "workspace", "total", "limit");
  const std::vector<MemoryUse> uses = forecast.MemoryByUse();
  for (size_t place = 0; place < uses.size(); ++place) {
    const MemoryUse& use = uses[place];
    const size_t first = place * copies;
    const Card& smallest =
        *std::ranges::min_element(std::span(forecast.cards).subspan(first, copies), {}, &Card::memory);
    absl::StrAppendFormat(&text, kRow, copies == 1 ? absl::StrCat(first) : absl::StrCat(first, "-", first + copies - 1),
                          Printable(smallest.name), FormatBytes(use.weights), FormatBytes(use.gradients),
                          FormatBytes(use.optimizer), FormatBytes(use.activations), FormatBytes(use.workspace),
                          FormatBytes(plan.peak_memory[place]), FormatBytes(plan.memory_limits[place]));
  }
  return text;
}

}  // namespace

std::string DescribeForecast(const Forecast& forecast, const std::vector<std::string>& changes) {
  const Plan& plan = forecast.plan();
  const proto::ParallelConfig& parallel = forecast.job.config.parallel();
  std::string text = MemoryTable(forecast) + "\n";
  if (!plan.fits) {
    absl::StrAppend(
        &text, "The job does not fit, even as above. ",
        changes.empty() ? "No single small change is enough.\n" : "It would with any one of these changes:\n");
    for (const std::string& change : changes) absl::StrAppend(&text, "  ", Printable(change), "\n");
    return text;
  }
  absl::StrAppend(&text, "The job fits, with parallel.pipeline=", parallel.pipeline(),
                  " parallel.data=", parallel.data(), " parallel.tensor=", parallel.tensor(),
                  parallel.has_expert() ? absl::StrCat(" parallel.expert=", parallel.expert()) : "", ".\n");
  if (const double cost = forecast.SoftCapCost(); cost > 0)
    absl::StrAppendFormat(
        &text,
        "The fused attention kernels have no soft cap. Doing without them adds about %.0f%% to the layers' time.\n",
        100 * cost);
  if (const std::string savings = plan.layout.savings.Describe(); !savings.empty())
    absl::StrAppend(&text, "To save memory: ", savings, ".\n");
  absl::StrAppend(&text, "Host memory: ", FormatBytes(forecast.HostBytes()), ", and ",
                  FormatBytes(forecast.SnapshotBytes()), " more to save checkpoints in the background.\n");
  const proto::FailureConfig& failure = forecast.job.config.failure();
  if (failure.has_snapshot_every() ? failure.snapshot_every() > 0 : failure.max_restarts() > 0) {
    absl::StrAppend(&text, "Snapshots, if there is room: ", FormatBytes(2 * forecast.SnapshotBytes()),
                    " of /dev/shm on one host, or twice that over several.\n");
  }
  absl::StrAppendFormat(&text, "%s: %.0f %s/s", plan.measured ? "From the layers' times" : "Estimate, not measured",
                        forecast.TokensPerSecond(), forecast.job.task.takes_tokens() ? "tokens" : "samples");
  if (const std::optional<double> seconds = RunSeconds(forecast)) {
    absl::StrAppend(
        &text, ", and ",
        absl::FormatDuration(absl::Ceil(absl::Seconds(*seconds), *seconds > 600 ? absl::Minutes(1) : absl::Seconds(1))),
        " for ", Count(forecast.job.config.train().steps(), "step"));
  }
  return text + ".\n";
}

std::string ForecastToJson(const Forecast& forecast, const std::vector<std::string>& changes) {
  const Plan& plan = forecast.plan();
  const Layout& layout = plan.layout;
  const proto::ParallelConfig& parallel = forecast.job.config.parallel();
  OrderedJson json = {
      {"fits", plan.fits}, {"tokens_per_s", plan.fits ? forecast.TokensPerSecond() : 0}, {"measured", plan.measured}};
  const std::vector<MemoryUse> uses = forecast.MemoryByUse();
  for (size_t rank = 0; rank < forecast.cards.size(); ++rank) {
    const size_t place = rank / CopiesOf(forecast);
    const MemoryUse& use = uses[place];
    json["peak_memory_bytes"].push_back(std::llround(plan.peak_memory[place]));
    json["ranks"].push_back({{"device", forecast.cards[rank].name},
                             {"limit_bytes", std::llround(plan.memory_limits[place])},
                             {"weight_bytes", std::llround(use.weights)},
                             {"gradient_bytes", std::llround(use.gradients)},
                             {"optimizer_bytes", std::llround(use.optimizer)},
                             {"activation_bytes", std::llround(use.activations)},
                             {"workspace_bytes", std::llround(use.workspace)}});
  }
  json["host_memory_bytes"] = std::llround(forecast.HostBytes());
  json["parallel"] = {{"pipeline", parallel.pipeline()}, {"data", parallel.data()}, {"tensor", parallel.tensor()}};
  if (parallel.has_expert()) json["parallel"]["expert"] = parallel.expert();
  if (const double cost = forecast.SoftCapCost(); cost > 0) json["soft_cap_cost"] = cost;
  json["schedule"] = layout.name;
  json["split"] = layout.split;
  json["stage_ranks"] = layout.family.stage_ranks;
  for (const Recomputation& each : layout.savings.recompute) json["recomputed_layers"].push_back(each.layers);
  json["offload_activations"] = layout.savings.offload_activations;
  json["offload_optimizer"] = layout.savings.offload_optimizer;
  if (const std::optional<double> seconds = RunSeconds(forecast)) json["run_seconds"] = *seconds;
  if (!plan.fits) json["changes_that_fit"] = changes;
  return ToText(json) + "\n";
}

}  // namespace sluice
