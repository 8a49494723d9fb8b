#include "sluice/trainer/report/peak_flops.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace sluice {
namespace {

// Each GPU's peak in TFLOP/s. The first entry whose words are in the GPU's name counts, so a variant must come before
// its family.
constexpr auto kPeaks = std::to_array<std::pair<std::string_view, double>>(
    {{"B200", 2250},       {"H200 NVL", 835},   {"H200", 989},       {"GH200", 989},      {"H100 NVL", 835},
     {"H100 PCIe", 756},   {"H100", 989},       {"A100", 312},       {"A40", 149.7},      {"A30", 165},
     {"A10", 125},         {"L40S", 362},       {"L40", 181},        {"L4", 121},         {"T4", 65},
     {"RTX A6000", 154.8}, {"RTX 5090", 209.5}, {"RTX 4090", 165.2}, {"RTX 3090 Ti", 80}, {"RTX 3090", 71}});

// Words that mark a MIG slice of a card, or a slower card that shares a listed name.
constexpr std::array kUnlisted = {"MIG", "Laptop", "D"};

}  // namespace

std::optional<double> PeakFlops(std::string_view name, c10::ScalarType precision) {
  const std::string words = absl::StrCat(" ", absl::StrReplaceAll(name, {{"-", " "}}), " ");
  const auto has = [&](std::string_view part) { return words.find(absl::StrCat(" ", part, " ")) != std::string::npos; };
  const auto* found = std::ranges::find_if(kPeaks, has, &decltype(kPeaks)::value_type::first);
  if (precision == c10::kFloat || found == kPeaks.end() || std::ranges::any_of(kUnlisted, has)) return std::nullopt;
  return found->second * 1e12;
}

}  // namespace sluice
