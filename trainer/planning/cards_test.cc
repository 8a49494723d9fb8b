#include "sluice/trainer/planning/cards.h"

#include "gtest/gtest.h"

namespace sluice {
namespace {

TEST(PeakFlopsTest, GoesByWholeWordsOfTheName) {
  for (const auto& [name, teraflops] : {std::pair("NVIDIA H100 80GB HBM3", 989.0),
                                        {"NVIDIA H100 PCIe", 756},
                                        {"NVIDIA A100-SXM4-80GB", 312},
                                        {"NVIDIA A10", 125},
                                        {"NVIDIA L4", 121},
                                        {"NVIDIA GeForce RTX 3090 Ti", 80}}) {
    EXPECT_EQ(PeakFlops(name, c10::kBFloat16), teraflops * 1e12) << name;
  }
  for (const char* name : {"", "NVIDIA A10G", "NVIDIA RTX A1000", "NVIDIA GeForce RTX 4090 Laptop GPU",
                           "NVIDIA A100-SXM4-80GB MIG 1g.10gb"})
    EXPECT_EQ(PeakFlops(name, c10::kBFloat16), std::nullopt) << name;
  EXPECT_EQ(PeakFlops("NVIDIA H200", c10::kFloat), std::nullopt);
}

}  // namespace
}  // namespace sluice
