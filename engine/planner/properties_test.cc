// Seeded properties of every generator, over ranks, microbatches, chunks, caps and costs.
#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "sluice/base/testing.h"
#include "sluice/engine/planner/greedy.h"
#include "sluice/engine/schedule/compile.h"
#include "sluice/engine/schedule/generators.h"
#include "sluice/engine/schedule/testing.h"

namespace sluice {
namespace {

class PropertiesTest : public testing::TestWithParam<std::string> {
 protected:
  int Draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  // Small whole numbers, zero among them, make the ties that break a careless transfer order.
  Costs RandomCosts(int stages) {
    Costs costs = Costs::Unit(stages);
    for (Costs::Stage& stage : costs.stages) stage = {1.0 * Draw(0, 4), 1.0 * Draw(0, 4), 1.0 * Draw(0, 4)};
    costs.transfer = Draw(0, 2);
    return costs;
  }

  // Runs the programs over unbuffered, untagged channels with ranks taking turns at random. Shares no code with the
  // validator.
  void RunUnbuffered(const CompiledSchedule& compiled, int cap) {
    const Schedule& schedule = compiled.schedule;
    const std::vector<Program>& programs = compiled.programs;
    std::vector<size_t> next(programs.size());
    std::vector<std::set<std::tuple<char, int, int>>> has(programs.size());
    std::map<int, int> outstanding;
    const auto key = [](const Action& a) {
      return std::tuple(a.ComputesInputGrad() ? 'B' : a.Letter(), a.stage, a.microbatch);
    };
    int released = 0;
    for (bool moved = true; std::exchange(moved, false);) {
      const int offset = Draw(0, schedule.ranks() - 1);
      for (int turn = 0; turn < schedule.ranks(); ++turn) {
        const int rank = (turn + offset) % schedule.ranks();
        if (next[rank] == programs[rank].size()) continue;
        const auto& [kind, action, peer] = programs[rank][next[rank]];
        const auto [letter, stage, microbatch] = key(action);
        if (kind == Instruction::Kind::kReceive) continue;
        if (kind == Instruction::Kind::kSend) {
          ASSERT_LT(next[peer], programs[peer].size());
          const Instruction& theirs = programs[peer][next[peer]];
          if (theirs.kind != Instruction::Kind::kReceive || theirs.peer != rank) continue;
          ASSERT_EQ(theirs.action, action);
          ASSERT_TRUE(has[rank].contains(key(action)));
          has[peer].insert(key(action));
          ++next[peer];
        } else {
          ASSERT_TRUE(letter != 'F' || stage == 0 || has[rank].contains({'F', stage - 1, microbatch}));
          ASSERT_TRUE(letter != 'B' || has[rank].contains({'F', stage, microbatch}));
          ASSERT_TRUE(letter != 'B' || stage + 1 == schedule.stages() ||
                      has[rank].contains({'B', stage + 1, microbatch}));
          ASSERT_TRUE(letter != 'W' || has[rank].contains({'B', stage, microbatch}));
          ASSERT_TRUE(has[rank].insert(key(action)).second);
          outstanding[stage] += letter == 'F' ? 1 : action.Releases() ? -1 : 0;
          released += action.Releases() ? 1 : 0;
          ASSERT_LE(outstanding[stage], cap);
        }
        ++next[rank];
        moved = true;
      }
    }
    EXPECT_EQ(released, schedule.stages() * schedule.microbatches);
  }

  std::mt19937 random_{20240607};
};

TEST_P(PropertiesTest, EverySmallCaseEndsUnderItsCap) {
  for (int ranks = 1; ranks <= 5; ++ranks) {
    for (int chunks = 1; chunks <= (GetParam() == "interleaved" ? 3 : 1); ++chunks) {
      ASSERT_OK_AND_ASSIGN(const ScheduleFamily family, NamedSchedule(GetParam(), ranks, chunks));
      for (int microbatches = 1; microbatches <= 11; ++microbatches) {
        for (int cap = 1; cap <= microbatches; ++cap) {
          SCOPED_TRACE(absl::StrCat("p=", ranks, " v=", chunks, " m=", microbatches, " cap=", cap));
          ASSERT_OK_AND_ASSIGN(const auto compiled,
                               Compile(family.Make(microbatches), Costs::Unit(std::ssize(family.stage_ranks)), cap));
          RunUnbuffered(compiled, cap);
        }
      }
    }
  }
}

TEST_P(PropertiesTest, RandomCasesEndUnderTheirCap) {
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    ASSERT_OK_AND_ASSIGN(ScheduleFamily family, NamedSchedule(GetParam(), Draw(1, 12), Draw(1, 4)));
    if (trial % 5 == 0) {
      std::ranges::shuffle(family.stage_ranks, random_);
      family = BreadthFirst(family.stage_ranks);
    }
    if (trial % 2 == 0) family = WithSplitBackward(family, Draw(0, 3));
    const Schedule schedule = family.Make(Draw(1, 40));
    const int cap = Draw(1, trial % 3 == 0 ? 40 : 5);
    ASSERT_OK_AND_ASSIGN(const auto compiled, Compile(schedule, RandomCosts(schedule.stages()), cap));
    RunUnbuffered(compiled, cap);
  }
}

TEST_P(PropertiesTest, PlannedOrdersEndUnderTheirCapAndMemory) {
  for (int trial = 0; trial < 100; ++trial) {
    SCOPED_TRACE(trial);
    ASSERT_OK_AND_ASSIGN(const ScheduleFamily family, NamedSchedule(GetParam(), Draw(1, 6), Draw(1, 3)));
    const int stages = static_cast<int>(family.stage_ranks.size());
    const int ranks = std::ranges::max(family.stage_ranks) + 1;
    GreedyProblem problem{family.stage_ranks,
                          RandomCosts(stages),
                          {.fixed = std::vector(ranks, 5.0)},
                          std::vector(ranks, 5.0 + Draw(0, 30)),
                          Draw(1, 9)};
    for (const int rank : family.stage_ranks) {
      problem.memory.stages.push_back({1.0 * Draw(0, 4), 1.0 * Draw(0, 4), 1.0 * Draw(0, 4)});
      problem.limits[rank] += 8;
    }
    const GreedyResult result =
        ScheduleGreedily(problem, GreedyPolicy::Seeds()[trial % 4].Near(random_).Near(random_), Draw(1, 30));
    ASSERT_OK_AND_ASSIGN(const auto compiled, Compile(result.schedule, problem.costs));
    RunUnbuffered(compiled, problem.max_outstanding.value_or(0));
    EXPECT_LE(compiled.timeline.makespan, result.makespan);
    EXPECT_THAT(PeakMemory(result.schedule, problem.memory), testing::Pointwise(testing::Le(), problem.limits));
  }
}

class WholeBackwardTest : public PropertiesTest {};

TEST_P(WholeBackwardTest, BubbleAndPeakMatchTheClosedForms) {
  for (int trial = 0; trial < 200; ++trial) {
    const bool interleaved = GetParam() == "interleaved";
    const int p = Draw(1, 8);
    const int v = interleaved ? Draw(2, 4) : 1;
    // The interleaved peak is for rounds of p microbatches, and enough of them to reach it.
    const int m = interleaved ? p * Draw(2, 5) : Draw(1, 40);
    const double f = Draw(1, 9), i = Draw(1, 9), w = Draw(1, 9), t = f + i + w;
    SCOPED_TRACE(absl::StrCat("p=", p, " v=", v, " m=", m, " costs=", f, ",", i, ",", w));
    ASSERT_OK_AND_ASSIGN(const ScheduleFamily family, NamedSchedule(GetParam(), p, v));
    const Costs costs{std::vector(family.stage_ranks.size(), Costs::Stage{f / v, i / v, w / v})};
    ASSERT_OK_AND_ASSIGN(const auto compiled, Compile(family.Make(m), costs));
    EXPECT_NEAR(compiled.timeline.makespan - m * t, (p - 1) * t / v, 1e-9);
    EXPECT_NEAR(compiled.timeline.BubbleFraction(), (p - 1.0) / (v * m + p - 1), 1e-9);
    const double peak = interleaved ? p + (p - 1.0) / v : GetParam() == "gpipe" ? m : std::min(p, m);
    EXPECT_NEAR(1.0 * std::ranges::max(PeakOutstandingByRank(compiled.schedule)) / v, peak, 1e-9);
  }
}

TEST_P(WholeBackwardTest, ACapThatIsMetChangesNothingAndACapOfOneRunsInSeries) {
  ASSERT_OK_AND_ASSIGN(const ScheduleFamily family, NamedSchedule(GetParam(), 4, 2));
  const Schedule schedule = family.Make(9);
  const Costs costs = Costs::Unit(schedule.stages());
  ASSERT_OK_AND_ASSIGN(const auto same, Compile(schedule, costs, std::ranges::max(PeakOutstandingByStage(schedule))));
  EXPECT_EQ(same.schedule.actions, schedule.actions);
  ASSERT_OK_AND_ASSIGN(const auto serial, Compile(schedule, costs, 1));
  EXPECT_EQ(serial.timeline.makespan, 9 * 3 * schedule.stages());
}

INSTANTIATE_TEST_SUITE_P(Kinds, PropertiesTest, testing::ValuesIn(ScheduleNames()));
INSTANTIATE_TEST_SUITE_P(Kinds, WholeBackwardTest, testing::Values("gpipe", "1f1b", "interleaved"));

struct Figures {
  double bubble;
  // Peak activation memory, in units of one microbatch on all of a rank's stages.
  double peak;
};

Figures FiguresOf(const std::string& kind, int p, int m, double f, double i, double w) {
  const ScheduleFamily family = NamedSchedule(kind, p, 1).value();
  const double v = static_cast<double>(family.stage_ranks.size()) / p;
  const CompiledSchedule compiled =
      Compile(family.Make(m), {std::vector(family.stage_ranks.size(), Costs::Stage{f / v, i / v, w / v})}).value();
  return {compiled.timeline.makespan - m * (f + i + w), std::ranges::max(PeakOutstandingByRank(compiled.schedule)) / v};
}

TEST(SplitBackwardTest, BubbleAndPeakMatchTheClosedForms) {
  for (int p = 2; p <= 12; ++p) {
    for (const int m : {2 * p, 3 * p + 1}) {
      SCOPED_TRACE(absl::StrCat("p=", p, " m=", m));
      EXPECT_THAT(FiguresOf("zero_bubble", p, m, 5, 6, 4), testing::FieldsAre((p - 1) * (5 + 6 - 4), p));
      // The last rank never idles once it has started.
      EXPECT_THAT(FiguresOf("zbv", p, m, 2, 2, 2), testing::FieldsAre(p - 1, p));
      // The bubble is half of the closed form for overlapped forward-backward pairs, since here each action of a pair
      // sends its result at once.
      EXPECT_THAT(FiguresOf("dualpipev", p, m, 2, 2, 2), testing::FieldsAre(p - 1, p + 0.5));
      const Figures half = FiguresOf("v_half", p, m, 2, 2, 2);
      EXPECT_NEAR(half.bubble, p * 6 / 2.0, 6);
      EXPECT_NEAR(half.peak, p / 2.0 + 1, 1);
    }
  }
}

TEST(InterleavedTest, BubbleNeedsNoDivisibility) {
  for (int p = 2; p <= 6; ++p) {
    for (int m = p; m <= 4 * p; ++m) {
      ASSERT_OK_AND_ASSIGN(const ScheduleFamily family, NamedSchedule("interleaved", p, 3));
      ASSERT_OK_AND_ASSIGN(const auto compiled, Compile(family.Make(m), Costs::Unit(3 * p)));
      EXPECT_EQ(compiled.timeline.makespan - 9 * m, 3 * (p - 1)) << "p=" << p << " m=" << m;
    }
  }
}

}  // namespace
}  // namespace sluice
