// Helpers for tests.
#ifndef SLUICE_BASE_TESTING_H_
#define SLUICE_BASE_TESTING_H_

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "sluice/base/status.h"

#define ASSERT_OK(...) ASSERT_EQ(::sluice::StatusOf(__VA_ARGS__), ::absl::OkStatus())
#define EXPECT_OK(...) EXPECT_EQ(::sluice::StatusOf(__VA_ARGS__), ::absl::OkStatus())
#define ASSERT_OK_AND_ASSIGN(target, ...)                \
  auto SLUICE_CONCAT(result_, __LINE__) = (__VA_ARGS__); \
  ASSERT_OK(SLUICE_CONCAT(result_, __LINE__));           \
  target = *std::move(SLUICE_CONCAT(result_, __LINE__))  // NOLINT(bugprone-macro-parentheses): a declaration.

namespace sluice {

// Returns the error message of a Status or StatusOr, or "(succeeded)", for use with matchers.
template <typename Result>
std::string FailureOf(const Result& result) {
  return StatusOf(result).ok() ? "(succeeded)" : std::string(StatusOf(result).message());
}

// Returns the error message of a kInvalidArgument result, or a placeholder for any other, for use with matchers.
template <typename Result>
std::string RefusalOf(const Result& result) {
  return absl::IsInvalidArgument(StatusOf(result)) ? FailureOf(result) : "(not refused as bad input)";
}

// Creates and returns a temporary folder that belongs to the running test.
inline std::filesystem::path TestFolder() {
  const auto* test = testing::UnitTest::GetInstance()->current_test_info();
  std::filesystem::path folder = std::filesystem::path(testing::TempDir()) / test->test_suite_name() / test->name();
  std::filesystem::create_directories(folder);
  return folder;
}

inline std::filesystem::path WriteTestFile(const std::string& name, std::string_view contents) {
  std::filesystem::path path = TestFolder() / name;
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

}  // namespace sluice

#endif  // SLUICE_BASE_TESTING_H_
