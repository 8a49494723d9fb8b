#include "sluice/data/data_files.h"

#include <glob.h>

#include <algorithm>
#include <array>
#include <system_error>
#include <utility>

#include "sluice/base/status.h"
#include "sluice/data/splits.h"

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
  // A Megatron dataset, which is a .bin and an .idx file, is listed once, by its .bin file.
  for (std::filesystem::path& file : files) {
    if (file.extension() == ".idx") file.replace_extension(".bin");
  }
  std::ranges::sort(files);
  files.erase(std::ranges::unique(files).begin(), files.end());
  return files;
}

absl::StatusOr<std::vector<std::filesystem::path>> ListSplit(const std::filesystem::path& path, Split split) {
  std::error_code ignored;
  const bool is_folder = is_directory(path, ignored);
  if (!is_folder && split == Split::kValidation) return std::vector<std::filesystem::path>();
  SLUICE_ASSIGN_OR_RETURN(std::vector<std::filesystem::path> files, ListFiles(path));
  if (!is_folder || split == Split::kAll) return files;
  absl::StatusOr<Splits> splits = FindSplits(path, std::move(files));
  SLUICE_RETURN_IF_ERROR(WithContext(splits.status(), path.string()));
  if (split == Split::kValidation || (split == Split::kHeldOut && !splits->validation.empty()))
    return std::move(splits->validation);
  if (split == Split::kHeldOut && !splits->test.empty()) return std::move(splits->test);
  if (splits->train.empty()) return BadInput(path.string(), ": the folder holds no file of a training split");
  return std::move(splits->train);
}

std::string KindOf(const DataFile& file) {
  return std::array{"text", "examples", "tokens"}[static_cast<int>(file.format->kind)];
}

}  // namespace

absl::StatusOr<std::vector<DataFile>> FindDataFiles(const std::filesystem::path& path, const std::string& format,
                                                    Split split) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::filesystem::path> paths, ListSplit(path, split));
  std::vector<DataFile> files;
  for (const std::filesystem::path& each : paths) {
    SLUICE_ASSIGN_OR_RETURN(files.emplace_back(), DataFile::Open(each, format));
    if (KindOf(files[0]) == KindOf(files.back())) continue;
    const auto [first, second] = std::minmax({KindOf(files[0]), KindOf(files.back())});
    return BadInput(files[0].path.string(), " and ", each.string(), " mix ", first, " with ", second,
                    "; narrow the path with a glob");
  }
  return files;
}

}  // namespace sluice
