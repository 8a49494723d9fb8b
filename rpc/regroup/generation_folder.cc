#include "sluice/rpc/regroup/generation_folder.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/rpc/agree.h"

namespace sluice {
namespace {

constexpr size_t kMaxBytes = 1 << 20;

class FileBoard final : public NoticeBoard {
 public:
  explicit FileBoard(std::filesystem::path path) : path_(std::move(path)) {}

  absl::Status Post(const std::string& notice) override { return WriteFileAtomically(path_, notice); }
  absl::StatusOr<std::string> Read() override {
    if (!IsListed(path_)) return absl::UnavailableError("rank 0 has not yet published its address");
    return ReadFile(path_, kMaxBytes);
  }

 private:
  const std::filesystem::path path_;
};

}  // namespace

std::filesystem::path GenerationFolder::PathOf(int64_t number, const char* suffix) const {
  return folder_ / absl::StrCat(number, suffix);
}

int64_t GenerationFolder::Newest() const {
  int64_t newest = 0;
  if (!IsListed(folder_)) return newest;
  for (const std::string& name : ListFolder(folder_).value_or(std::vector<std::string>())) {
    if (int64_t number = 0; absl::SimpleAtoi(absl::StripSuffix(name, ".claim"), &number))
      newest = std::max(newest, number);
  }
  return newest;
}

absl::StatusOr<bool> GenerationFolder::TryToClaim(const Claim& claim) const {
  const int64_t number = claim.generation.number;
  SLUICE_RETURN_IF_ERROR(CreateFolder(folder_));
  absl::StatusOr<OutputFile> file = OutputFile::CreateNew(PathOf(number, ".claim"), 0600);
  if (absl::IsAlreadyExists(file.status())) return false;
  SLUICE_RETURN_IF_ERROR(file.status());
  SLUICE_RETURN_IF_ERROR(
      file->Append(absl::StrCat(claim.generation.ToText(), "\n", claim.lobby, "\n", claim.token, "\n")));
  std::error_code ignored;
  for (const char* suffix : {".lease", ".address"}) remove(PathOf(number - 1, suffix), ignored);
  return true;
}

std::optional<GenerationFolder::Claim> GenerationFolder::ReadClaim(int64_t number) const {
  const std::vector<std::string> lines =
      absl::StrSplit(ReadFile(PathOf(number, ".claim"), kMaxBytes).value_or(""), '\n');
  const std::optional<Generation> generation = Generation::Parse(lines[0]);
  if (!generation || lines.size() != 4) return std::nullopt;
  return Claim{*generation, lines[1], lines[2]};
}

void GenerationFolder::WriteLease(int64_t number, const std::string& text) const {
  // A lease that cannot be written runs out, and another worker then takes over.
  if (absl::StatusOr<OutputFile> file = OutputFile::Create(PathOf(number, ".lease")); file.ok())
    file->Append(text).IgnoreError();
}

std::string GenerationFolder::ReadLease(int64_t number) const {
  return ReadFile(PathOf(number, ".lease"), kMaxBytes).value_or("");
}

void GenerationFolder::WriteEnd(int64_t number, const absl::Status& outcome) const {
  // The first line has the keys of the status's payloads, which mark a kind of ending.
  std::string text;
  outcome.ForEachPayload([&](std::string_view key, const absl::Cord&) { absl::StrAppend(&text, key, " "); });
  absl::StrAppend(&text, "\n", PackResult(outcome.ok() ? absl::StatusOr<std::string>("finished") : outcome));
  // All members write the same, so the first is enough.
  if (absl::StatusOr<OutputFile> file = OutputFile::CreateNew(PathOf(number, ".end")); file.ok())
    file->Append(text).IgnoreError();
}

std::optional<absl::Status> GenerationFolder::ReadEnd(int64_t number) const {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(ReadFile(PathOf(number, ".end"), kMaxBytes).value_or(""), absl::MaxSplits('\n', 1));
  if (parts.second.empty()) return std::nullopt;
  absl::Status outcome = UnpackResult(parts.second, 0).status();
  for (const std::string_view key : absl::StrSplit(parts.first, ' ', absl::SkipEmpty())) outcome.SetPayload(key, {});
  return outcome;
}

std::shared_ptr<NoticeBoard> GenerationFolder::BoardOf(int64_t number) const {
  return std::make_shared<FileBoard>(PathOf(number, ".address"));
}

}  // namespace sluice
