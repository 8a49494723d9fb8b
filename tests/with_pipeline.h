#ifndef SLUICE_TESTS_WITH_PIPELINE_H_
#define SLUICE_TESTS_WITH_PIPELINE_H_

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

// By name. They are defined on rank 0 only.
using Weights = std::map<std::string, at::Tensor>;
Weights FetchWeights(Pipeline& pipeline);

}  // namespace sluice

#endif  // SLUICE_TESTS_WITH_PIPELINE_H_
