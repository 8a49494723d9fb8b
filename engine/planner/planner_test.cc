#include "sluice/engine/planner/planner.h"

#include <random>

#include "sluice/base/testing.h"
#include "sluice/engine/schedule/generators.h"

namespace sluice {
namespace {

using testing::HasSubstr;

ModelProfile UnevenModel(std::mt19937& random, int layers) {
  ModelProfile profile{.transfer = 0.5, .overhead = 0.1};
  for (int i = 0; i < layers; ++i) {
    const double size = 1 + static_cast<double>(random() % 9) * (i + 1 == layers ? 3 : 1);
    profile.layers.push_back({.forward = size,
                              .input_grad = size * (1 + static_cast<double>(random() % 3) / 4),
                              .weight_grad = size * static_cast<double>(random() % 5) / 4,
                              .held = 100e6,
                              .held_for_weights = 50e6,
                              .output_bytes = 5e6,
                              .state_bytes = 20e6,
                              .step = size / 4});
  }
  return profile;
}

void ForEverySplit(int layers, int stages, std::vector<int>& split, const std::function<void()>& body) {
  if (stages == 0) return layers == 0 ? body() : void();
  for (int count = 1; count <= layers - stages + 1; ++count) {
    split.push_back(count);
    ForEverySplit(layers - count, stages - 1, split, body);
    split.pop_back();
  }
}

TEST(PlannerTest, ItsSplitIsWithinTwoPercentOfBruteForce) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 24; ++trial) {
    const int ranks = 2 + trial % 2;
    const int layers = 7 + trial % 3;
    const int microbatches = 2 + trial % 7;
    const ModelProfile profile = UnevenModel(random, layers);
    LayoutOptions options{.schedule = trial % 4 == 0 ? "auto" : ScheduleNames()[trial % ScheduleNames().size()]};
    ASSERT_OK_AND_ASSIGN(const std::vector<Plan> plans, MakePlans(profile, ranks, microbatches, options));
    double best = plans[0].step_time;
    for (const int stages : {ranks, 2 * ranks}) {
      ForEverySplit(layers, stages, options.split, [&] {
        const absl::StatusOr<std::vector<Plan>> given = MakePlans(profile, ranks, microbatches, options);
        if (given.ok()) best = std::min(best, (*given)[0].step_time);
      });
    }
    EXPECT_LE(plans[0].step_time, 1.02 * best) << trial << " " << options.schedule;
  }
}

TEST(PlannerTest, AsMemoryShrinksItSlowsRecomputesAndAtLastSaysWhatWouldFit) {
  std::mt19937 random(6);
  const ModelProfile profile = UnevenModel(random, 24);
  std::vector<double> times;
  bool some_recompute = false;
  for (const double limit : {6e9, 2.4e9, 1.6e9, 1.2e9, 0.9e9}) {
    ASSERT_OK_AND_ASSIGN(const std::vector<Plan> plans, MakePlans(profile, 4, 12, {.memory_limit = limit}));
    const Layout& layout = plans[0].layout;
    ASSERT_OK_AND_ASSIGN(const CompiledSchedule compiled, layout.Compile(12));
    EXPECT_THAT(PeakMemory(compiled.schedule, layout.costs.memory), testing::Each(testing::Le(limit)));
    EXPECT_LE(compiled.timeline.makespan, plans[0].step_time);
    const int64_t recomputed = std::ranges::count(layout.recompute, true);
    EXPECT_TRUE(limit < 6e9 || recomputed == 0);
    some_recompute = some_recompute || recomputed > 0;
    times.push_back(plans[0].step_time);
  }
  EXPECT_TRUE(some_recompute);
  EXPECT_LT(times.front(), times.back());

  const std::string refusal = RefusalOf(MakePlans(profile, 4, 12, {.memory_limit = 1e8}));
  ASSERT_THAT(refusal, HasSubstr("no layout fits the memory limit of 95.4 MiB; a limit of "));
  EXPECT_OK(MakePlans(profile, 4, 12,
                      {.memory_limit = std::stod(refusal.substr(refusal.rfind("limit of ") + 9)) * (1 << 20)}));
}

TEST(PlannerTest, ASlowRankGetsFewerLayers) {
  std::mt19937 random(8);
  for (int trial = 0; trial < 8; ++trial) {
    const int ranks = 2 + trial % 3;
    ModelProfile profile = UnevenModel(random, 16);
    profile.slowdowns.assign(ranks, 1);
    profile.slowdowns[random() % ranks] = 2;
    LayoutOptions options{.schedule = trial % 2 == 0 ? "1f1b" : "zero_bubble"};
    const double planned = MakePlans(profile, ranks, 12, options).value()[0].step_time;
    double best = planned;
    ForEverySplit(16, ranks, options.split,
                  [&] { best = std::min(best, MakePlans(profile, ranks, 12, options).value()[0].step_time); });
    EXPECT_LE(planned, 1.02 * best) << trial;
  }
  const ModelProfile even{.layers = std::vector(60, LayerProfile{1, 1, 1}), .slowdowns = {1, 1, 2, 1, 1, 1, 1, 1}};
  EXPECT_THAT(MakePlans(even, 8, 256, {.schedule = "1f1b"}).value()[0].layout.split,
              testing::ElementsAre(8, 8, 4, 8, 8, 8, 8, 8));
}

TEST(PlannerTest, ALargerDeviceGetsMoreLayers) {
  const ModelProfile profile{std::vector(12, LayerProfile{.forward = 1, .state_bytes = 10})};
  EXPECT_THAT(MakePlans(profile, 2, 4, {.schedule = "1f1b", .device_memory = {30, 100}}).value()[0].layout.split,
              testing::ElementsAre(3, 9));
  EXPECT_THAT(RefusalOf(MakePlans(profile, 2, 4, {.device_memory = {30, 80}})), HasSubstr("no layout fits a rank's"));
}

TEST(PlannerTest, ItTakesTheCheapestSavingsThatFit) {
  const LayerProfile layer{.forward = 1,
                           .input_grad = 1,
                           .weight_grad = 1,
                           .held = 10,
                           .output_bytes = 1,
                           .state_bytes = 16,
                           .optimizer_bytes = 10};
  ModelProfile profile{std::vector(16, layer)};
  const auto savings = [&](double limit, std::optional<double> host = std::nullopt) {
    return MakePlans(profile, 1, 4, {.memory_limit = limit, .host_memory = host}).value()[0].layout.savings;
  };
  EXPECT_EQ(savings(420).Describe(), "");
  EXPECT_EQ(savings(400).Describe(), "recomputing 2 layers");
  profile.host_bandwidth = 1000;
  EXPECT_EQ(savings(400).Describe(), "offloading the optimizer on 1 pipeline rank");
  EXPECT_EQ(savings(400, /*host=*/100).Describe(), "recomputing 2 layers");
  profile.host_bandwidth = 1;
  EXPECT_EQ(savings(400).Describe(), "recomputing 2 layers");
  EXPECT_EQ(savings(240).Describe(), "recomputing 2 layers, offloading the optimizer on 1 pipeline rank");
}

TEST(PlannerTest, WhatIsGivenIsKept) {
  std::mt19937 random(7);
  const ModelProfile profile = UnevenModel(random, 10);
  ASSERT_OK_AND_ASSIGN(const std::vector<Plan> plans,
                       MakePlans(profile, 2, 6, {.max_outstanding = 2, .split = {1, 2, 3, 4}, .recompute = true}));
  for (const Plan& plan : plans) {
    EXPECT_THAT(plan.layout.split, testing::ElementsAre(1, 2, 3, 4));
    EXPECT_THAT(plan.layout.recompute, testing::Each(true));
    // A plan also works for other numbers of microbatches than the one that it was made for.
    for (const int microbatches : {1, 6, 11}) {
      ASSERT_OK_AND_ASSIGN(const CompiledSchedule compiled, plan.layout.Compile(microbatches));
      EXPECT_THAT(PeakOutstandingByStage(compiled.schedule), testing::Each(testing::Le(2)));
    }
  }
  EXPECT_THAT(RefusalOf(MakePlans(profile, 11, 6, {})), HasSubstr("11 stages for 10 layers"));
  EXPECT_THAT(RefusalOf(MakePlans(profile, 2, 6, {.split = {3, 3, 4}})), HasSubstr("lists 3 stages"));
  EXPECT_OK(MakePlans(profile, 7, 6, {}));
}

TEST(PlannerTest, AShortBatchNeedsNoMoreMemory) {
  ASSERT_OK_AND_ASSIGN(const std::vector<Plan> plans, MakeUniformPlans({1, 1, 1, 1, 1}, 0, 4, 8, {}));
  for (const Plan& plan : plans) {
    for (int microbatches = 1; microbatches < 8; ++microbatches) {
      ASSERT_OK_AND_ASSIGN(const CompiledSchedule compiled, plan.layout.Compile(microbatches));
      EXPECT_THAT(PeakMemory(compiled.schedule, plan.layout.costs.memory),
                  testing::Pointwise(testing::Le(), plan.peak_memory))
          << plan.layout.name;
    }
  }
}

TEST(PlannerTest, ATiedWeightCountsOnceOnARankThatHasBothUses) {
  const ModelProfile profile{.layers = std::vector(4, LayerProfile{.forward = 1, .state_bytes = 40}),
                             .ties = {{0, 3, 30}}};
  EXPECT_THAT(MakePlans(profile, 2, 4, {.schedule = "zbv"}).value()[0].peak_memory, testing::ElementsAre(50, 80));
  EXPECT_THAT(MakePlans(profile, 2, 4, {.schedule = "1f1b"}).value()[0].peak_memory, testing::ElementsAre(80, 80));
}

TEST(PlannerTest, VeryManyStagesOrChunksAreStillPlanned) {
  EXPECT_OK(MakeUniformPlans({1, 1, 1, 1, 1}, 0, 1024, 2, {.schedule = "interleaved", .chunks = 64}));
  EXPECT_OK(MakeUniformPlans({1, 1, 1, 1, 1}, 0, 2, 2, {.chunks = 1024}));
}

TEST(PlannerTest, TheRankWithAHeavyHeadGetsLessOfTheRest) {
  ModelProfile profile{std::vector(26, LayerProfile{1, 1, 1})};
  profile.layers.back() = {11, 11, 11};
  ASSERT_OK_AND_ASSIGN(const std::vector<Plan> plans, MakePlans(profile, 2, 8, {}));
  const std::vector<int> ranks = plans[0].layout.LayerRanks();
  EXPECT_EQ(std::ranges::count(ranks, ranks.back()), 8);
  EXPECT_LT(plans[0].bubble, 0.04);
}

}  // namespace
}  // namespace sluice
