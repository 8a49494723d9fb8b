#ifndef SLUICE_TESTS_CASES_WITH_PIPELINE_H_
#define SLUICE_TESTS_CASES_WITH_PIPELINE_H_

#include <functional>
#include <map>
#include <string>

#include "sluice/engine/pipeline.h"

namespace sluice {

// A stage on each rank, for tests that name stages.
inline PipelineOptions OneFOneB() { return {.layout = {.schedule = "1f1b"}}; }

// Runs `body` on a new pipeline on TestDevice().
void WithPipeline(Session& session, const Model& model, PipelineOptions options,
                  const std::function<void(Pipeline&)>& body);

// Every kind that is not a file.
std::vector<std::string> EverySchedule();

// Compares the gradients on rank 0 with those given, by name.
void ExpectGradients(Pipeline& pipeline, const std::map<std::string, at::Tensor>& expected);

// By name. They are defined on rank 0 only.
using Weights = std::map<std::string, at::Tensor>;
Weights FetchWeights(Pipeline& pipeline);

// Bit for bit, unless `expected` is undefined, as on other ranks than 0.
void ExpectSameWeights(const Weights& actual, const Weights& expected);

// On rank 0, runs `body` as a job of that process alone.
void AloneOnRankZero(const Session& session, const std::function<void(Session&)>& body);

}  // namespace sluice

#endif  // SLUICE_TESTS_CASES_WITH_PIPELINE_H_
