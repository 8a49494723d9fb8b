#include "sluice/engine/execution/loss_table.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "sluice/base/status.h"

namespace sluice {

LossTable::LossTable(const Model& model) : model_(model) {
  model_.layers.clear();
  for (const auto& [name, metric] : model.metrics) names_.push_back(name);
  names_.insert(names_.end(), model.layer_metrics.begin(), model.layer_metrics.end());
  for (const auto& [name, term] : model.auxiliary_losses) names_.push_back(name);
}

absl::Status LossTable::Check() const {
  if (!model_.loss) return BadInput("the model has no loss");
  for (const auto& [name, metric] : model_.metrics) {
    if (!metric) return BadInput("the metric ", name, " has no function");
  }
  for (const std::string& name : names_) {
    if (std::ranges::count(names_, name) > 1) return BadInput("two metrics or auxiliary losses are named ", name);
  }
  for (const auto& [name, term] : model_.auxiliary_losses) {
    if (!std::isfinite(term.coefficient)) return BadInput("the auxiliary loss ", name, " needs a finite coefficient");
    if (term.weight && !model_.loss_weight)
      return BadInput("the auxiliary loss ", name, " has its own weight, so the model must set loss_weight too");
  }
  return absl::OkStatus();
}

bool LossTable::loss_is_fused() const {
  const auto* function = model_.loss.target<decltype(Model::fused_loss)>();
  return function != nullptr && *function == model_.fused_loss;
}

int64_t LossTable::IndexOf(const std::string& name, bool is_loss) const {
  TORCH_CHECK(is_loss ? model_.auxiliary_losses.contains(name) : model_.layer_metrics.contains(name), "the model's ",
              is_loss ? "auxiliary_losses" : "layer_metrics", " do not list ", name);
  return 2 + 2 * (std::ranges::find(names_, name) - names_.begin());
}

bool LossTable::has_own_weights() const {
  return std::ranges::any_of(model_.auxiliary_losses, [](const auto& term) { return term.second.weight != nullptr; });
}

std::vector<double> LossTable::KnownWeights(std::span<const Microbatch> batch, bool from_inputs,
                                            bool from_targets) const {
  std::vector<double> terms(size());
  if (!has_own_weights()) return terms;
  for (const Microbatch& data : batch) {
    if (from_targets) terms[1] += model_.loss_weight(data.target);
    for (const auto& [name, term] : model_.auxiliary_losses) {
      if (from_inputs && term.weight) terms[IndexOf(name, /*is_loss=*/true) + 1] += term.weight(data.input);
    }
  }
  TORCH_CHECK(std::ranges::all_of(terms, [](double weight) { return std::isfinite(weight) && weight >= 0; }),
              "the weight of a loss must be finite and not negative");
  return terms;
}

std::map<std::string, double> LossTable::GradientScales(std::span<const double> weights,
                                                        LossReduction reduction) const {
  std::map<std::string, double> scales;
  for (const auto& [name, term] : model_.auxiliary_losses) {
    scales[name] = term.coefficient;
    if (!term.weight || reduction == LossReduction::kSum) continue;
    const double own = weights[IndexOf(name, /*is_loss=*/true) + 1];
    scales[name] *= own == 0 ? 0 : weights[1] / own;
  }
  return scales;
}

Scores LossTable::ScoresOf(std::span<const double> terms) const {
  Scores scores{{terms[0], terms[1]}};
  for (size_t i = 0; i < names_.size(); ++i) scores.metrics[names_[i]] = {terms[2 * i + 2], terms[2 * i + 3]};
  for (const auto& [name, term] : model_.auxiliary_losses) {
    if (!term.weight) scores.metrics[name].weight = terms[1];
  }
  for (const std::string& name : model_.layer_metrics) {
    if (const WeightedSum& metric = scores.metrics[name]; metric.weight == 0 && metric.sum == 0)
      scores.metrics.erase(name);
  }
  return scores;
}

double LossTable::TotalLoss(const Scores& scores, LossReduction reduction) const {
  const bool mean = reduction == LossReduction::kMean;
  double total = mean ? scores.loss.mean() : scores.loss.sum;
  for (const auto& [name, term] : model_.auxiliary_losses) {
    const WeightedSum& added = scores.metrics.at(name);
    total += term.coefficient * (!mean ? added.sum : added.weight == 0 ? 0 : added.mean());
  }
  return total;
}

}  // namespace sluice
