#include "sluice/data/formats/formats.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/data/formats/csv_records.h"
#include "sluice/data/formats/json_records.h"
#include "sluice/data/formats/parquet_records.h"
#include "sluice/text/decompress.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using enum DataFormat::Kind;

constexpr size_t kStartBytes = 1 << 16;

// Returns the extension in lower case, or for a compressed file the extension before that one.
std::string ExtensionOf(const fs::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  return extension == ".gz" || extension == ".zst" || extension == ".zstd" ? ExtensionOf(path.stem()) : extension;
}

bool IsJson(const fs::path& path, std::string_view /*start*/) {
  return std::ranges::count(std::array{".jsonl", ".ndjson", ".json"}, ExtensionOf(path)) > 0;
}

bool IsCsv(const fs::path& path, std::string_view /*start*/) {
  return ExtensionOf(path) == ".csv" || ExtensionOf(path) == ".tsv";
}

bool IsParquet(const fs::path& path, std::string_view start) {
  return ExtensionOf(path) == ".parquet" || start.starts_with("PAR1\x15");
}

// Returns whether the file is of an unsupported type that must not be mistaken for plain text.
bool HasUnreadExtension(const fs::path& path) {
  return std::ranges::count(
             std::array{".arrow", ".feather", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".xlsx", ".xls", ".ods"},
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
    {.name = "llmc", .kind = kTokens, .detect = IsLlmc, .layout = LlmcLayout},
    {.name = "parquet", .kind = kRecords, .detect = IsParquet, .read = ReadParquetRecords},
    {.name = "jsonl", .kind = kRecords, .detect = IsJson, .read = ReadJsonRecords},
    {.name = "json", .kind = kRecords, .read = ReadJsonRecords},
    {.name = "csv", .kind = kRecords, .detect = IsCsv, .read = ReadCsvRecords},
    {.name = "tsv", .kind = kRecords, .read = ReadCsvRecords},
    {.name = "megatron", .kind = kTokens, .detect = IsMegatron, .layout = MegatronLayout},
    {.name = "uint16", .kind = kTokens, .layout = Uint16Layout},
    {.name = "text", .kind = kText, .detect = IsText, .layout = ByteLayout},
};

absl::StatusOr<const DataFormat*> FindFormat(std::string_view name, const fs::path& path, std::string_view start) {
  if (name != "auto" && name != "llmc" && IsLlmc(path, start))
    return BadInput("an llm.c shard, but data.format is ", name);
  if (start.starts_with("version https://git-lfs"))
    return BadInput("only a pointer of Git LFS; fetch the file with `git lfs pull`");
  for (const DataFormat& format : kFormats) {
    if (name == "auto" ? format.detect != nullptr && format.detect(path, start) : name == format.name) return &format;
  }
  if (HasUnreadExtension(path))
    return BadInput(ExtensionOf(path), " files are not read; give text, JSON, CSV or Parquet");
  return BadInput("neither text nor an llm.c shard; for 16-bit tokens without a header, set data.format to uint16");
}

}  // namespace

absl::StatusOr<DataFile> DataFile::Open(const fs::path& path, std::string_view format) {
  SLUICE_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  SLUICE_ASSIGN_OR_RETURN(std::string start, file.Read(0, kStartBytes));
  // Token ids may look like the start of a compressed file by chance.
  const bool compressed = IsCompressed(start) && path.extension() != ".bin";
  if (compressed) {
    start.clear();
    const absl::Status read = ForEachRawBlock(path, [&](std::string_view block, int64_t) {
      return (start += block).size() < kStartBytes ? absl::OkStatus() : absl::CancelledError();
    });
    if (!absl::IsCancelled(read)) SLUICE_RETURN_IF_ERROR(read);
  }
  const absl::StatusOr<const DataFormat*> found = FindFormat(format, path, start);
  SLUICE_RETURN_IF_ERROR(WithContext(found.status(), path.string()));
  if (compressed && ((*found)->kind == kTokens || (*found)->read == ReadParquetRecords))
    return BadInput(path.string(), ": a ", (*found)->name, " file is read in place, so decompress it first");
  const bool encoded = IsUtf16(start) || start.starts_with("\uFEFF") || absl::StrContains(start, "\r\n");
  return DataFile{path, *found, compressed || (encoded && format != "text")};
}

}  // namespace sluice
