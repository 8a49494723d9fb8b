#include "sluice/trainer/objective.h"

#include <cmath>

#include "sluice/base/status.h"

namespace sluice {
namespace {

class Supervised final : public Objective {
 public:
  explicit Supervised(bool language_model) : language_model_(language_model) {}

  absl::Status ForwardBackward(Pipeline& pipeline, Batch batch) override { return pipeline.ForwardBackward(batch); }

  absl::StatusOr<std::map<std::string, double>> Evaluate(Pipeline& pipeline, const DataSource& data) override {
    SLUICE_ASSIGN_OR_RETURN(auto means, EvaluateEpoch(pipeline, data));
    if (language_model_) means["perplexity"] = std::exp(means["loss"]);
    return means;
  }

 private:
  const bool language_model_;
};

}  // namespace

absl::StatusOr<std::map<std::string, double>> EvaluateEpoch(Pipeline& pipeline, const DataSource& data,
                                                            const std::function<void(Batch&)>& complete) {
  std::map<std::string, WeightedSum> totals;
  const auto add = [&](const std::string& name, const auto& terms) {
    totals[name].sum += terms.sum;
    totals[name].weight += terms.weight;
  };
  for (int64_t step = 0; data.sampler.Position(step) < data.sampler.samples; ++step) {
    pipeline.session().Work("the reading of held-out data");
    SLUICE_ASSIGN_OR_RETURN(Batch batch, data.ReadReplicaBatch(step, pipeline));
    if (complete) complete(batch);
    SLUICE_ASSIGN_OR_RETURN(const Evaluation evaluation, pipeline.Forward(batch, {.outputs = false}));
    for (const auto& [name, terms] : evaluation.losses.total.metrics) add(name, terms);
    add("loss", evaluation.losses.total.loss);
  }
  std::map<std::string, double> means;
  for (const auto& [name, total] : totals) means[name] = total.mean();
  return means;
}

std::unique_ptr<Objective> SupervisedObjective(bool language_model) {
  return std::make_unique<Supervised>(language_model);
}

}  // namespace sluice
