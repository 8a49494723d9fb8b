#include "sluice/tests/with_pipeline.h"

#include "sluice/base/testing.h"
#include "sluice/comm/testing.h"

namespace sluice {

void WithPipeline(Session& session, const Model& model, PipelineOptions options,
                  const std::function<void(Pipeline&)>& body) {
  options.device = TestDevice(session);
  ASSERT_OK_AND_ASSIGN(const auto pipeline, Pipeline::Create(session, model, options));
  body(*pipeline);
  // No rank closes its connections while another still uses them.
  if (!testing::Test::HasFailure() && session.status().ok()) {
    EXPECT_OK(session.AllGather(""));
  }
}

Weights FetchWeights(Pipeline& pipeline) {
  Weights weights;
  for (const ParameterInfo& info : pipeline.parameters().entries())
    weights[info.name] = pipeline.FetchParameter(info.name).value();
  return weights;
}

}  // namespace sluice
