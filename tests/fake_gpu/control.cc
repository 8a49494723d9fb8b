#include "sluice/tests/fake_gpu/control.h"

#include <cstdlib>
#include <iostream>
#include <mutex>
#include <optional>
#include <random>
#include <utility>

#include "gtest/gtest.h"

namespace sluice::fake_gpu {
namespace {

struct State {
  std::mutex mutex;
  bool expecting = false;
  std::vector<std::string> violations;
  std::mt19937 random;
  std::optional<std::vector<Launched>> launches;
};

// Never destroyed, like all the double's state, since its streams' threads run until the process ends.
State& state() {
  static State* const kState = [] {
    const char* rank = std::getenv("SLUICE_TEST_RANK");
    return new State{.random = std::mt19937(rank == nullptr ? 0 : std::stoi(rank))};
  }();
  return *kState;
}

}  // namespace

Controls& controls() {
  static auto* const kControls = new Controls;
  return *kControls;
}

void NoteLaunch(Launched launched) {
  const std::scoped_lock lock(state().mutex);
  if (std::optional<std::vector<Launched>>& launches = state().launches) launches->push_back(std::move(launched));
}

std::vector<Launched> TakeLaunches() {
  const std::scoped_lock lock(state().mutex);
  return std::exchange(state().launches, std::vector<Launched>()).value_or(std::vector<Launched>());
}

void Violation(const std::string& what) {
  const std::scoped_lock lock(state().mutex);
  if (state().expecting) return state().violations.push_back(what);
  // Outside a test, nothing would look at the failure.
  if (testing::UnitTest::GetInstance()->current_test_info() == nullptr) std::cerr << what << "\n";
  ADD_FAILURE() << "the fake GPU objects: " << what;
}

void ExpectViolations() {
  const std::scoped_lock lock(state().mutex);
  state().expecting = true;
}

std::vector<std::string> Violations() {
  const std::scoped_lock lock(state().mutex);
  return state().violations;
}

int Random(int limit) {
  const std::scoped_lock lock(state().mutex);
  return std::uniform_int_distribution(0, limit)(state().random);
}

}  // namespace sluice::fake_gpu
