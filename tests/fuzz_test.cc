// Feeds every parser of ours mutations of a good input. Each must answer with a value or a status, and with no crash or
// exception. SLUICE_FUZZ_ROUNDS and SLUICE_FUZZ_SEED vary it.

#include <filesystem>
#include <string>

#include "ATen/ops/ones.h"
#include "absl/strings/str_format.h"
#include "sluice/base/file.h"
#include "sluice/base/fuzzing.h"
#include "sluice/checkpoint/checkpoint.h"
#include "sluice/checkpoint/manifest.h"
#include "sluice/comm/message_header.h"
#include "sluice/comm/value_codec.h"
#include "sluice/driver/wire.h"

namespace sluice {
namespace {

const Value& Sample() {
  static const Value kSample =
      c10::ivalue::Tuple::create({at::ones({2, 3}), c10::List<int64_t>({1, 2}), "text", 1.5, Value(), [] {
                                    c10::Dict<std::string, at::Tensor> dict;
                                    dict.insert("key", at::ones({4}, at::kLong));
                                    return dict;
                                  }()});
  return kSample;
}

TEST(FuzzTest, SafetensorsHeaders) {
  const std::filesystem::path path = TestFolder() / "good";
  ASSERT_OK(WriteSafetensors(path, {{"a", at::kHalf, {2, 3}}, {"b", at::kLong, {}}},
                             [](const TensorInfo& info) { return at::ones(info.shape); }));
  const std::string good = ReadFile(path, 1000).value();
  const std::string data = good.substr(good.size() - 20);
  Fuzz(good.substr(8, good.size() - 28), [&](const std::string& header) {
    const uint64_t size = header.size();
    const std::string bytes = std::string(reinterpret_cast<const char*>(&size), 8) + header + data;
    SLUICE_ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(WriteTestFile("mutant", bytes)));
    for (const auto& [name, entry] : file.entries()) file.CopyTo(entry, at::ones(entry.info.shape));
    return absl::OkStatus();
  });
}

TEST(FuzzTest, Manifests) {
  const std::filesystem::path folder = TestFolder() / "checkpoint";
  std::filesystem::copy("tests/checkpoint_v1/checkpoints/step-3", folder, std::filesystem::copy_options::recursive);
  Fuzz(ReadFile(folder / kManifestFile, 1 << 20).value(), [&](const std::string& text) {
    WriteTestFile("checkpoint/manifest.json", text);
    WriteTestFile("checkpoint/manifest.crc32c", absl::StrFormat("%08x", Crc32c(text)));
    SLUICE_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(folder));
    for (const proto::Manifest::Piece& piece : checkpoint.manifest().pieces())
      checkpoint.Read(piece.tensor(), piece.slot());
    return checkpoint.Verify();
  });
}

TEST(FuzzTest, MessageAndValueHeaders) {
  ASSERT_OK_AND_ASSIGN(Message message, EncodeValue("label", Sample()));
  Fuzz(PackMessage(message, at::kCPU).value(), [](const std::string& bytes) {
    SLUICE_ASSIGN_OR_RETURN(UnpackedMessage unpacked, UnpackMessage(bytes, at::kCPU));
    return DecodeValue(std::move(unpacked.message), /*peer=*/0, "label").status();
  });
}

TEST(FuzzTest, ADriversValues) {
  v1::Value good;
  ASSERT_OK(ValueWriter().Add(Sample(), good));
  Fuzz(good.SerializeAsString(), [](const std::string& bytes) {
    v1::Value description;
    if (!description.ParseFromString(bytes)) return BadInput("not a message");
    ValueReader reader(1 << 20);
    SLUICE_RETURN_IF_ERROR(reader.Add(description).status());
    SLUICE_RETURN_IF_ERROR(reader.Fill(std::string(56, '\1')));
    return reader.Finish();
  });
}

}  // namespace
}  // namespace sluice
