#include "sluice/base/text.h"

#include "gtest/gtest.h"

namespace sluice {
namespace {

TEST(TextTest, ReadsSizesAsPeopleWriteThem) {
  for (const auto& [text, bytes] : {std::pair<const char*, int64_t>("4096", 4096),
                                    {"1e3", 1000},
                                    {"256 B", 256},
                                    {"25MiB", 25 << 20},
                                    {"25 mib", 25 << 20},
                                    {"2Gi", int64_t{2} << 30},
                                    {"2k", 2048},
                                    {"1.5GB", 1'500'000'000}}) {
    EXPECT_EQ(ParseBytes(text), bytes) << text;
  }
  for (const char* text : {"", "MiB", "0", "-1KiB", "1 XB", "1 MiBs", "1,5GB", "1e30"})
    EXPECT_EQ(ParseBytes(text), std::nullopt) << text;
}

}  // namespace
}  // namespace sluice
