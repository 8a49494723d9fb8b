#include "sluice/models/hf/hub.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "sluice/base/file.h"
#include "sluice/base/host.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/models/hf/download.h"
#include "sluice/models/hf/files.h"
#include "sluice/text/chat/template_files.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return exists(path, ignored);
}

bool IsCommit(const std::string& text) { return text.size() == 40 && std::ranges::all_of(text, absl::ascii_isxdigit); }

std::string ReadTrimmed(const fs::path& file) {
  return std::string(absl::StripAsciiWhitespace(ReadFile(file, 4096).value_or("")));
}

fs::path Home() { return GetEnv("HF_HOME").value_or(CacheHome() / "huggingface"); }

// Reads an environment variable, or else the one that it replaced.
std::optional<std::string> Setting(const char* name, const char* older_name) {
  return GetEnv(name) ? GetEnv(name) : GetEnv(older_name);
}

bool IsOn(const std::optional<std::string>& setting) {
  return std::ranges::count(std::array{"1", "true", "yes", "on"}, absl::AsciiStrToLower(setting.value_or(""))) > 0;
}

std::string Token() {
  if (IsOn(GetEnv("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return "";
  const std::optional<std::string> given = Setting("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
  return given ? std::string(absl::StripAsciiWhitespace(*given))
               : ReadTrimmed(GetEnv("HF_TOKEN_PATH").value_or(Home() / "token"));
}

// One model's folder in the Hugging Face cache. refs/REVISION holds a commit hash, snapshots/COMMIT has that commit's
// files, and .no_exist/COMMIT marks the files that the commit is known to lack.
class Repository {
 public:
  Repository(const std::string& given, bool weights) : weights_(weights) {
    std::tie(name_, revision_) = std::pair<std::string, std::string>(absl::StrSplit(given, '@'));
    if (revision_.empty()) revision_ = "main";
    folder_ = fs::path(Setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE").value_or(Home() / "hub")) /
              ("models--" + absl::StrReplaceAll(name_, {{"/", "--"}}));
    commit_ = IsCommit(revision_) ? revision_ : ReadTrimmed(folder_ / "refs" / revision_);
  }

  fs::path snapshot() const { return folder_ / "snapshots" / commit_; }

  bool HasModel() const {
    if (!IsCommit(commit_) || !Exists(snapshot() / "config.json")) return false;
    if (!weights_ || Exists(snapshot() / kHfWeightsFile)) return true;
    const absl::StatusOr<std::set<std::string>> shards = ShardNames(snapshot() / kHfIndexFile);
    return shards.ok() &&
           std::ranges::all_of(*shards, [&](const std::string& name) { return Exists(snapshot() / name); });
  }

  // Other programs fetch only the files that they need, so any of these may be missing.
  bool HasCompanionFiles() const {
    return std::ranges::all_of(kCompanionFiles, [&](const char* name) {
      return Exists(snapshot() / name) || Exists(folder_ / ".no_exist" / commit_ / name);
    });
  }

  absl::Status Complete() {
    SLUICE_ASSIGN_OR_RETURN(const std::set<std::string> offered, List());
    SLUICE_RETURN_IF_ERROR(CreateFolder(snapshot()));
    SLUICE_ASSIGN_OR_RETURN(const FolderLock lock, FolderLock::Acquire(folder_, /*wait=*/true));
    if (weights_ && !offered.contains(kHfWeightsFile) && !offered.contains(kHfIndexFile)) {
      SLUICE_RETURN_IF_ERROR(RefuseOtherWeights(name_, offered));
      return BadInput(name_, " has no weights in safetensors form on the hub");
    }
    for (const fs::path name : offered) {
      if (name.parent_path() == kMoreTemplatesFolder && name.extension() == ".jinja")
        SLUICE_RETURN_IF_ERROR(Fetch(name));
    }
    std::map<std::string, std::string> absent;
    for (const char* name : kCompanionFiles) {
      if (!offered.contains(name)) absent[name] = "";
      if (offered.contains(name)) SLUICE_RETURN_IF_ERROR(Fetch(name));
    }
    if (weights_ && offered.contains(kHfWeightsFile)) {
      SLUICE_RETURN_IF_ERROR(Fetch(kHfWeightsFile));
    } else if (weights_) {
      SLUICE_RETURN_IF_ERROR(Fetch(kHfIndexFile));
      SLUICE_ASSIGN_OR_RETURN(const std::set<std::string> shards, ShardNames(snapshot() / kHfIndexFile));
      for (const std::string& shard : shards) SLUICE_RETURN_IF_ERROR(Fetch(shard));
    }
    // config.json comes last, so that an interrupted download is not mistaken for a complete one.
    SLUICE_RETURN_IF_ERROR(Fetch("config.json"));
    SLUICE_RETURN_IF_ERROR(WriteFolder(folder_ / ".no_exist" / commit_, absent));
    return revision_ == commit_ ? absl::OkStatus() : WriteFolder(folder_ / "refs", {{revision_, commit_}});
  }

 private:
  absl::Status Get(const std::string& path, const std::string& label, int64_t from,
                   const std::function<absl::Status(std::string_view)>& sink) const {
    const std::string endpoint = GetEnv("HF_ENDPOINT").value_or("https://huggingface.co");
    return Download(absl::StrCat(absl::StripSuffix(endpoint, "/"), path), Token(), label, from, sink);
  }

  // Asks the Hub to resolve the revision to `commit_`, and returns the names of that commit's files. A model that is
  // already cached keeps its commit.
  absl::StatusOr<std::set<std::string>> List() {
    std::string text;
    SLUICE_RETURN_IF_ERROR(Get(absl::StrCat("/api/models/", name_, "/revision/", HasModel() ? commit_ : revision_),
                               "Looking up " + name_, 0, [&](std::string_view piece) {
                                 return (text += piece).size() > (64 << 20) ? BadInput("the hub's answer is too large")
                                                                            : absl::OkStatus();
                               }));
    absl::StatusOr<Json> json = ParseJsonObject(text);
    if (!json.ok() || !(*json)["sha"].is_string() || !IsCommit((*json)["sha"]))
      return absl::UnavailableError("the Hugging Face Hub's response has no commit hash; check HF_ENDPOINT");
    commit_ = (*json)["sha"];
    std::set<std::string> names;
    for (Json& file : (*json)["siblings"]) {
      if (file.is_object() && file["rfilename"].is_string()) names.insert(file["rfilename"]);
    }
    return names;
  }

  absl::Status Fetch(const std::string& name) const {
    if (Exists(snapshot() / name)) return absl::OkStatus();
    // What an interrupted download has fetched stays here. A commit's files never change, so the next one can go on.
    const fs::path partial =
        PartialPath(folder_ / "blobs" / absl::StrCat(commit_, "-", absl::StrReplaceAll(name, {{"/", "-"}})));
    SLUICE_RETURN_IF_ERROR(CreateFolder(partial.parent_path()));
    std::error_code missing;
    const auto kept = static_cast<int64_t>(file_size(partial, missing));
    SLUICE_ASSIGN_OR_RETURN(OutputFile file, missing ? OutputFile::Create(partial) : OutputFile::Reopen(partial, kept));
    const absl::Status status = Get(absl::StrCat("/", name_, "/resolve/", commit_, "/", name), "Downloading " + name,
                                    missing ? 0 : kept, [&](std::string_view piece) { return file.Append(piece); });
    if (absl::IsOutOfRange(status) && !missing && remove(partial, missing)) return Fetch(name);
    // The Hub lists a gated model's files to anyone, and refuses only the files themselves.
    SLUICE_RETURN_IF_ERROR(absl::IsUnauthenticated(status) ? absl::PermissionDeniedError(status.message()) : status);
    SLUICE_RETURN_IF_ERROR(file.Sync());
    SLUICE_RETURN_IF_ERROR(CreateFolder((snapshot() / name).parent_path()));
    return Rename(partial, snapshot() / name);
  }

  const bool weights_;
  std::string name_;
  std::string revision_;
  fs::path folder_;
  std::string commit_;
};

}  // namespace

absl::StatusOr<fs::path> FindHubModel(const std::string& name, bool weights) {
  Repository repository(name, weights);
  const bool cached = repository.HasModel();
  if (IsOn(Setting("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))) {
    if (cached) return repository.snapshot();
    return BadInput(name, ": no such folder, nor a model in the Hugging Face cache, and HF_HUB_OFFLINE is set");
  }
  const absl::Status status = cached && repository.HasCompanionFiles() ? absl::OkStatus() : repository.Complete();
  if (cached && !status.ok())
    Warn(absl::StrCat("the cached copy of ", name, " may lack a chat template or a tokenizer file (", status.message(),
                      "); set HF_HUB_OFFLINE=1 not to ask the hub"));
  if (cached || status.ok()) return repository.snapshot();
  if (absl::IsPermissionDenied(status)) {
    return BadInput(
        name,
        " is a gated model: accept its licence on its page on the hub, and set HF_TOKEN to a token of that account",
        Token().empty() ? "" : "; the present token has no access");
  }
  if (absl::IsNotFound(status) || absl::IsUnauthenticated(status))
    return BadInput(name, ": no such folder, nor a model on the hub; a private one needs a valid HF_TOKEN (",
                    status.message(), ")");
  return WithContext(status, name + " is not a local folder, and not in the Hugging Face cache");
}

}  // namespace sluice
