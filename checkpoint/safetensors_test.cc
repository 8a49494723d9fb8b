#include "sluice/checkpoint/safetensors.h"

#include "ATen/ops/arange.h"
#include "ATen/ops/empty.h"
#include "sluice/base/testing.h"

namespace sluice {
namespace {

using testing::HasSubstr;

std::string FileOf(const std::string& header, size_t data_bytes) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + std::string(data_bytes, '\0');
}

TEST(SafetensorsTest, ReadsBackWhatItWroteAndRefusesEveryTruncation) {
  // The three bytes leave the floats after them unaligned.
  const std::vector<TensorInfo> tensors = {{"bytes", at::kByte, {3}},
                                           {"floats", at::kFloat, {2, 3}},
                                           {"none", at::kLong, {0}},
                                           {"scalar", at::kBFloat16, {}}};
  const auto make = [](const TensorInfo& info) {
    return at::arange(at::empty(info.shape).numel()).add(1).view(info.shape);
  };
  const std::filesystem::path path = TestFolder() / "whole.safetensors";
  ASSERT_OK(WriteSafetensors(path, tensors, make));
  ASSERT_OK_AND_ASSIGN(const SafetensorsFile file, SafetensorsFile::Open(path));
  for (const TensorInfo& info : tensors) {
    const SafetensorsFile::Entry& entry = file.entries().at(info.name);
    EXPECT_EQ(entry.info.dtype, info.dtype);
    const at::Tensor read = at::empty(info.shape, at::kLong);
    file.CopyTo(entry, read);
    EXPECT_TRUE(read.equal(make(info))) << info.name;
  }
  ASSERT_OK_AND_ASSIGN(const std::string bytes, ReadFile(path, 1000));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(RefusalOf(SafetensorsFile::Open(WriteTestFile("cut", bytes.substr(0, size)))),
                HasSubstr("cut: truncated"));
  }
}

TEST(SafetensorsTest, RefusesBadHeaders) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"PK\3\4 a zip archive", "not a safetensors file"},
      {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
      {FileOf("{", 0), "not valid JSON"},
      {FileOf(std::string(1000, '['), 0), "nested too deeply"},
      {FileOf(R"({"a": 1})", 0), "entry for a is malformed"},
      {FileOf(R"({"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}})", 4), "malformed"},
      {FileOf(R"({"a": {"dtype": "F4", "shape": [1], "data_offsets": [0, 4]}})", 4), "unsupported dtype F4"},
      {FileOf(R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", 4), "does not match"},
      {FileOf(R"({"a": {"dtype": "F32", "shape": [4611686018427387904], "data_offsets": [0, 0]}})", 0),
       "does not match"},
  };
  for (const auto& [bytes, message] : cases)
    EXPECT_THAT(RefusalOf(SafetensorsFile::Open(WriteTestFile("bad", bytes))), HasSubstr(message));
}

}  // namespace
}  // namespace sluice
