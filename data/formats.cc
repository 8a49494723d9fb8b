#include "sluice/data/formats.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <string>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// An llm.c header starts with one of these two numbers, a version and the token count.
constexpr int32_t kLlmcMagic16 = 20240520;
constexpr int32_t kLlmcMagic32 = 20240801;
constexpr int64_t kLlmcHeaderBytes = 1024;
constexpr size_t kMaxLineBytes = size_t{64} << 20;

template <typename T>
T Load(std::string_view bytes, int64_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

std::string ExtensionOf(const fs::path& path) { return absl::AsciiStrToLower(path.extension().string()); }

bool IsLlmc(const fs::path& /*path*/, std::string_view start) {
  return start.size() >= 4 && (Load<int32_t>(start, 0) == kLlmcMagic16 || Load<int32_t>(start, 0) == kLlmcMagic32);
}

absl::StatusOr<TokenLayout> LlmcLayout(const fs::path& /*path*/, std::string_view bytes) {
  if (!IsLlmc({}, bytes)) return BadInput("not an llm.c shard: the magic number is missing");
  if (std::ssize(bytes) < kLlmcHeaderBytes) return BadInput("truncated: the file ends inside its header");
  const bool wide = Load<int32_t>(bytes, 0) == kLlmcMagic32;
  if (Load<int32_t>(bytes, 1) != (wide ? 7 : 1))
    return BadInput("an llm.c shard of unknown version ", Load<int32_t>(bytes, 1));
  const int64_t width = wide ? 4 : 2;
  const int64_t promised = Load<uint32_t>(bytes, 2);
  const int64_t held = std::ssize(bytes) - kLlmcHeaderBytes;
  if (held != promised * width) {
    return BadInput(held < promised * width ? "truncated" : "too long", ": its header promises ", promised,
                    " tokens in ", promised * width, " bytes, but ", held, " follow");
  }
  return TokenLayout{kLlmcHeaderBytes, width};
}

bool IsMegatron(const fs::path& path, std::string_view /*start*/) {
  std::error_code ignored;
  return exists(fs::path(path).replace_extension(".idx"), ignored);
}

// The .idx file beside a Megatron .bin file has a header of 34 bytes, and then the length of each sequence.
absl::StatusOr<TokenLayout> MegatronLayout(const fs::path& path, std::string_view bytes) {
  const fs::path index_path = fs::path(path).replace_extension(".idx");
  const int64_t size = std::ssize(bytes);
  constexpr int64_t kHeaderBytes = 34;
  SLUICE_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(index_path));
  const std::string_view index = file.bytes();
  const std::string name = index_path.filename();
  if (std::ssize(index) < kHeaderBytes || !index.starts_with("MMIDIDX") || Load<uint64_t>(index.substr(9), 0) != 1)
    return BadInput(name, " is not a Megatron index of version 1");
  const std::map<int, int64_t> widths = {{1, 1}, {2, 1}, {3, 2}, {4, 4}, {5, 8}, {8, 2}};
  const auto width = widths.find(index[17]);
  if (width == widths.end()) return BadInput(name, " says that the tokens are not whole numbers");
  const auto sequences = Load<uint64_t>(index.substr(18), 0);
  if (sequences > (index.size() - kHeaderBytes) / 12) return BadInput(name, " is truncated");
  uint64_t promised = 0;
  for (uint64_t i = 0; i < sequences; ++i)
    promised += Load<uint32_t>(index.substr(kHeaderBytes), static_cast<int64_t>(i));
  if (promised * width->second == size) return TokenLayout{0, width->second};
  return BadInput(promised * width->second > size ? "truncated" : "too long", ": ", name, " promises ", promised,
                  " tokens in ", promised * width->second, " bytes, but it has ", size);
}

absl::StatusOr<TokenLayout> Uint16Layout(const fs::path& /*path*/, std::string_view bytes) {
  if (bytes.size() % 2 != 0) return BadInput("truncated: 16-bit tokens cannot fill an odd number of bytes");
  return TokenLayout{0, 2};
}

bool IsJsonl(const fs::path& path, std::string_view /*start*/) {
  const std::string extension = ExtensionOf(path);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

// Calls `handle` for each line that is not blank.
absl::Status ReadLines(const fs::path& path, ProgressMeter& progress, RecordHandler handle) {
  int64_t line = 0;
  std::string text;
  const auto finish = [&] {
    ++line;
    if (text.size() > kMaxLineBytes) return BadInput(path.string(), ":", line, ": longer than the limit of 64 MiB");
    const absl::Status status = absl::StripAsciiWhitespace(text).empty() ? absl::OkStatus() : handle(line, text);
    text.clear();
    return status;
  };
  SLUICE_RETURN_IF_ERROR(ForEachBlock(path, [&](std::string_view block, int64_t bytes) {
    progress.Add(bytes);
    for (size_t end = 0; (end = block.find_first_of("\r\n")) != std::string_view::npos; block.remove_prefix(end + 1)) {
      text += block.substr(0, end);
      SLUICE_RETURN_IF_ERROR(finish());
    }
    return (text += block).size() > kMaxLineBytes ? finish() : absl::OkStatus();
  }));
  return finish();
}

// Returns whether the file is of an unsupported type that must not be mistaken for plain text.
bool HasUnreadExtension(const fs::path& path) {
  return std::ranges::count(std::array{".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".zip"},
                            ExtensionOf(path)) > 0;
}

bool IsText(const fs::path& path, std::string_view start) {
  return !HasUnreadExtension(path) && ExtensionOf(path) != ".bin" &&
         (!absl::StrContains(start, '\0') || IsUtf16(start));
}

// With `data.tokenizer: bytes`, each byte of a text is a token.
absl::StatusOr<TokenLayout> ByteLayout(const fs::path& /*path*/, std::string_view /*bytes*/) { return TokenLayout(); }

// `data.format: auto` takes the first format that detects the file, so text, which matches nearly any file, is last.
constexpr DataFormat kFormats[] = {
    {.name = "llmc", .kind = DataFormat::Kind::kTokens, .detect = IsLlmc, .layout = LlmcLayout},
    {.name = "jsonl", .kind = DataFormat::Kind::kRecords, .detect = IsJsonl, .read = ReadLines},
    {.name = "megatron", .kind = DataFormat::Kind::kTokens, .detect = IsMegatron, .layout = MegatronLayout},
    {.name = "uint16", .kind = DataFormat::Kind::kTokens, .layout = Uint16Layout},
    {.name = "text", .kind = DataFormat::Kind::kText, .detect = IsText, .layout = ByteLayout},
};

}  // namespace

absl::StatusOr<const DataFormat*> FindDataFormat(std::string_view name, const fs::path& path, std::string_view start) {
  if (name != "auto" && name != "llmc" && IsLlmc(path, start))
    return BadInput("an llm.c shard, but data.format is ", name);
  for (const DataFormat& format : kFormats) {
    if (name == "auto" ? format.detect != nullptr && format.detect(path, start) : name == format.name) return &format;
  }
  if (HasUnreadExtension(path)) return BadInput(ExtensionOf(path), " files are not read; give plain text or JSONL");
  return BadInput("neither text nor an llm.c shard; for 16-bit tokens without a header, set data.format to uint16");
}

}  // namespace sluice
