#include "sluice/data/data_files.h"

#include <glob.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

absl::StatusOr<std::vector<std::filesystem::path>> ListFiles(const std::filesystem::path& path) {
  std::vector<std::filesystem::path> files;
  std::error_code error;
  if (is_directory(path, error)) {
    for (std::filesystem::recursive_directory_iterator entry(path, error), end; !error && entry != end;
         entry.increment(error)) {
      std::error_code ignored;
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory(ignored)) {
        files.push_back(*entry);
      }
    }
    if (error) return BadInput(path.string(), ": ", error.message());
    if (files.empty()) return BadInput(path.string(), ": the folder holds no file");
  } else if (!exists(path, error) && std::filesystem::exists(path.string() + ".idx", error)) {
    files.push_back(path.string() + ".idx");
  } else if (exists(path, error) || path.string().find_first_of("*?[") == std::string::npos) {
    files.push_back(path);
  } else {
    glob_t matches = {};
    if (glob(path.c_str(), GLOB_NOSORT, nullptr, &matches) == 0)
      files.assign(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
    globfree(&matches);
    if (files.empty()) return BadInput(path.string(), ": no file matches");
  }
  // A Megatron pair goes by its .bin file.
  for (std::filesystem::path& file : files) {
    if (file.extension() == ".idx") file.replace_extension(".bin");
  }
  std::ranges::sort(files);
  files.erase(std::ranges::unique(files).begin(), files.end());
  return files;
}

absl::StatusOr<std::string> FormatOf(const std::filesystem::path& path, std::string_view start,
                                     const std::string& given) {
  if (given != "auto") {
    if (given != "llmc" && HasLlmcMagic(start)) return BadInput("an llm.c shard, but data.format is ", given);
    return given;
  }
  if (HasLlmcMagic(start)) return "llmc";
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") return "jsonl";
  if (std::error_code ignored; exists(std::filesystem::path(path).replace_extension(".idx"), ignored))
    return "megatron";
  for (const char* other : {".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".zip"}) {
    if (extension == other) return BadInput(extension, " files are not read; give plain text or JSONL");
  }
  if (extension == ".bin" || (absl::StrContains(start, '\0') && !IsUtf16(start)))
    return BadInput("neither text nor an llm.c shard; for 16-bit tokens without a header, set data.format to uint16");
  return "text";
}

std::string KindOf(const DataFile& file) {
  return file.format == "text" ? "text" : file.format == "jsonl" ? "JSONL" : "tokens";
}

}  // namespace

bool HasLlmcMagic(std::string_view bytes) {
  int32_t magic = 0;
  if (bytes.size() >= sizeof(magic)) std::memcpy(&magic, bytes.data(), sizeof(magic));
  return magic == kLlmcMagic16 || magic == kLlmcMagic32;
}

absl::StatusOr<std::vector<DataFile>> FindDataFiles(const std::filesystem::path& path, const std::string& format) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::filesystem::path> paths, ListFiles(path));
  std::vector<DataFile> files;
  for (const std::filesystem::path& each : paths) {
    SLUICE_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(each));
    const std::string_view start = file.bytes().substr(0, 65536);
    const absl::StatusOr<std::string> found = FormatOf(each, start, format);
    SLUICE_RETURN_IF_ERROR(WithContext(found.status(), each.string()));
    files.push_back({each, *found, IsUtf16(start) || start.starts_with("\uFEFF") || absl::StrContains(start, "\r\n")});
    if (KindOf(files[0]) == KindOf(files.back())) continue;
    const auto [first, second] = std::minmax({KindOf(files[0]), KindOf(files.back())});
    return BadInput(files[0].path.string(), " and ", each.string(), " mix ", first, " with ", second,
                    "; narrow the path with a glob");
  }
  return files;
}

}  // namespace sluice
