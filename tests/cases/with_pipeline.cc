#include "sluice/tests/cases/with_pipeline.h"

#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/schedule/generators.h"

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

std::vector<std::string> EverySchedule() {
  std::vector<std::string> kinds = ScheduleNames();
  kinds.emplace_back("auto");
  return kinds;
}

void ExpectGradients(Pipeline& pipeline, const std::map<std::string, at::Tensor>& expected) {
  for (const auto& [name, wanted] : expected) {
    ASSERT_OK_AND_ASSIGN(const at::Tensor gradient, pipeline.FetchGradient(name));
    EXPECT_TRUE(pipeline.session().rank() != 0 || gradient.allclose(wanted, 1e-4, 1e-6)) << name;
  }
}

void ExpectSameWeights(const Weights& actual, const Weights& expected) {
  for (const auto& [name, weight] : expected) EXPECT_TRUE(!weight.defined() || actual.at(name).equal(weight)) << name;
}

void AloneOnRankZero(const Session& session, const std::function<void(Session&)>& body) {
  if (session.rank() != 0) return;
  ASSERT_OK_AND_ASSIGN(const auto alone, Session::Join({}));
  body(*alone);
  EXPECT_OK(alone->Leave());
}

Weights FetchWeights(Pipeline& pipeline) {
  Weights weights;
  for (const ParameterInfo& info : pipeline.parameters().entries())
    weights[info.name] = pipeline.FetchParameter(info.name).value();
  return weights;
}

}  // namespace sluice
