#include "sluice/checkpoint/memory/inventory.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <ranges>
#include <set>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "sluice/base/status.h"
#include "sluice/checkpoint/manifest.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The ranks whose hosts hold each share.
using Holders = std::map<ShareName, std::vector<int>>;

absl::StatusOr<Holders> GatherHolders(Session& session, const std::vector<std::string>& own) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> lists, session.AllGather(absl::StrJoin(own, "/")));
  Holders holders;
  for (int rank = 0; rank < std::ssize(lists); ++rank) {
    for (const std::string_view text : absl::StrSplit(lists[rank], '/')) {
      if (const std::optional<ShareName> name = ShareName::Parse(std::string(text))) holders[*name].push_back(rank);
    }
  }
  return holders;
}

std::vector<int> MissingShares(const Holders& holders, const ShareName& any) {
  std::vector<int> missing;
  for (int rank = 0; rank < any.ranks; ++rank) {
    const auto found = holders.find(any.OfRank(rank));
    if (found == holders.end() || found->second.empty()) missing.push_back(rank);
  }
  return missing;
}

// The rank that verifies and serves a share. This spreads the work over a host's ranks.
int ServerOf(const Holders& holders, const ShareName& name) {
  const std::vector<int>& ranks = holders.at(name);
  return ranks[name.rank % ranks.size()];
}

// Collective. Returns the index of each share of a snapshot, or nothing if a share is damaged. In that case, its server
// is struck from `holders`.
absl::StatusOr<std::vector<proto::ShareIndex>> GatherIndices(Session& session, const fs::path& folder,
                                                             const ShareName& any, Holders& holders) {
  session.Work("the checking of a snapshot");
  // A ShareIndex serves as the message here, with a serialized index under each share's name.
  proto::ShareIndex own;
  for (int rank = 0; rank < any.ranks; ++rank) {
    if (ServerOf(holders, any.OfRank(rank)) != session.rank()) continue;
    const std::string name = any.OfRank(rank).ToString();
    if (const absl::StatusOr<proto::ShareIndex> index = VerifyShare(folder / name); index.ok())
      (*own.mutable_files())[name] = index->SerializeAsString();
  }
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> texts, session.AllGather(own.SerializeAsString()));
  proto::ShareIndex all;
  (void)all.ParseFromString(absl::StrJoin(texts, ""));
  std::vector<proto::ShareIndex> indices(any.ranks);
  for (int rank = 0; rank < any.ranks; ++rank) {
    const ShareName name = any.OfRank(rank);
    const auto found = all.files().find(name.ToString());
    if (found != all.files().end() && indices[rank].ParseFromString(found->second)) continue;
    std::erase(holders[name], ServerOf(holders, name));
    return std::vector<proto::ShareIndex>();
  }
  return indices;
}

absl::StatusOr<Checkpoint> OpenSnapshot(const std::vector<proto::ShareIndex>& indices, const ShareName& any,
                                        const Holders& holders, int own_rank, ShareReader& reader) {
  struct Location {
    int holder;
    ShareName share;
    int64_t start;
    int64_t end;
  };
  std::vector<Location> locations;
  proto::Manifest manifest;
  for (int rank = 0; rank < any.ranks; ++rank) {
    const ShareName name = any.OfRank(rank);
    const int holder = std::ranges::count(holders.at(name), own_rank) > 0 ? own_rank : ServerOf(holders, name);
    (void)manifest.MergeFromString(indices[rank].manifest());
    for (int64_t start = 0; const int64_t end : indices[rank].ends())
      locations.push_back({holder, name, std::exchange(start, end), end});
  }
  const auto read = [&reader, locations = std::move(locations)](int index, const proto::Manifest::Piece& piece,
                                                                const at::Tensor& destination) {
    const auto& [holder, share, start, end] = locations[index];
    TORCH_CHECK(std::cmp_equal(end - start, destination.nbytes()), KeyOf(piece), " has the wrong size in a snapshot");
    char* const data = static_cast<char*>(destination.mutable_data_ptr());
    size_t done = 0;
    ThrowIfError(reader.Read(holder, share, start, end, [&](std::string_view bytes) {
      done += bytes.copy(data + done, destination.nbytes() - done);
      return absl::OkStatus();
    }));
    TORCH_CHECK(done == destination.nbytes() && Crc32c({data, done}) == piece.crc32c(), KeyOf(piece),
                " does not match its checksum in a snapshot");
  };
  return Checkpoint::FromPieces("a snapshot in memory", std::move(manifest),
                                {indices[0].files().begin(), indices[0].files().end()}, read);
}

}  // namespace

absl::StatusOr<Inventory> Inventory::Take(Session& session, const fs::path& folder, ShareReader& reader) {
  const std::vector<std::string> own = ListFolder(folder).value_or(std::vector<std::string>());
  SLUICE_ASSIGN_OR_RETURN(Holders holders, GatherHolders(session, own));
  std::set<ShareName, std::greater<>> snapshots;
  for (const ShareName& name : std::views::keys(holders)) snapshots.insert(name.OfRank(0));

  Inventory inventory;
  std::optional<ShareName> chosen;
  for (const ShareName& any : snapshots) {
    inventory.highest_serial = std::max(inventory.highest_serial, any.serial);
    while (!chosen && MissingShares(holders, any).empty()) {
      SLUICE_ASSIGN_OR_RETURN(const auto indices, GatherIndices(session, folder, any, holders));
      if (indices.empty()) continue;
      SLUICE_ASSIGN_OR_RETURN(inventory.snapshot, OpenSnapshot(indices, any, holders, session.rank(), reader));
      inventory.serial = any.serial;
      chosen = any;
    }
  }
  if (!chosen && !snapshots.empty()) {
    const ShareName& newest = *snapshots.begin();
    const std::vector<int> missing = MissingShares(holders, newest);
    inventory.loss = absl::StrCat("that of step ", newest.step, " has lost the part of rank",
                                  missing.size() == 1 ? " " : "s ", absl::StrJoin(missing, ", "));
  }
  for (const std::string& text : own) {
    const std::optional<ShareName> name = ShareName::Parse(text);
    if (std::error_code ignored; name ? name->OfRank(0) != chosen : text.ends_with(ShareWriter::kPartialSuffix))
      remove(folder / text, ignored);
  }
  return inventory;
}

}  // namespace sluice
