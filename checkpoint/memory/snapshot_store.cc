#include "sluice/checkpoint/memory/snapshot_store.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "sluice/base/clock.h"
#include "sluice/base/hash.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/rpc/agree.h"
#include "sluice/rpc/launch/job_file.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

std::string NewId() { return NewToken().substr(0, 16); }

// A hash of what a job must keep in order to go on from a snapshot. The depth of its pipeline may change.
std::string FingerprintOf(const SessionOptions& options) {
  uint64_t hash = 0;
  for (const auto& [name, value] : options.facts) {
    if (name != "parallel.pipeline" && name != "parallel.split") hash = HashText(HashText(hash, name), value);
  }
  return absl::StrCat(absl::Hex(hash));
}

// The bytes that snapshots may take on this host, with those that `folder` holds already. They leave half of the free
// memory, for saving checkpoints and for other programs, and a tenth of the free /dev/shm, which NCCL needs too.
double RoomIn(const fs::path& folder) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  double room = error ? 0
                      : std::min(0.9 * static_cast<double>(space.available),
                                 static_cast<double>(HostMemory::Now().available) / 2);
  for (const std::string& name : ListFolder(folder).value_or(std::vector<std::string>())) {
    const uintmax_t size = file_size(folder / name, error);
    room += error ? 0 : static_cast<double>(size);
  }
  return room;
}

}  // namespace

absl::StatusOr<std::unique_ptr<SnapshotStore>> SnapshotStore::Open(Session& session, const fs::path& output) {
  std::unique_ptr<SnapshotStore> store(new SnapshotStore(session));
  SLUICE_RETURN_IF_ERROR(store->FindFolder(output));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, session.AllGather(SharedMemoryDomain()));
  store->AssignCopies(hosts);
  SLUICE_ASSIGN_OR_RETURN(store->reader_, ShareReader::Open(session, store->folder_, store->spans_hosts_));
  // A folder that cannot be kept may be another user's, so its shares are not read. Put() reports the cause.
  std::error_code ignored;
  const bool usable = exists(store->folder_, ignored) && store->KeepFolder().ok();
  SLUICE_ASSIGN_OR_RETURN(store->inventory_, Inventory::Take(session, usable ? store->folder_ : "", *store->reader_));
  store->serial_ = store->inventory_.highest_serial;
  store->confirmed_ = store->inventory_.serial;
  return store;
}

SnapshotStore::~SnapshotStore() {
  if (reader_ != nullptr) reader_->Cancel();
}

absl::Status SnapshotStore::FindFolder(const fs::path& output) {
  const std::optional<std::string> given = GetEnv(kSnapshotFolderVariable);
  const fs::path id_file = output / "snapshots.id";
  const std::string own = given || session_.rank() != 0 ? "" : ReadFile(id_file, 100).value_or("");
  SLUICE_ASSIGN_OR_RETURN(const std::string text, BroadcastFromRankZero(session_, NewId() + " " + own));
  std::vector<std::string> words = absl::StrSplit(text, absl::ByAnyChar(" \n"));
  origin_ = words[0];
  if (given) {
    // A script may have several pipelines.
    folder_ = fs::path(*given) / absl::StrCat(absl::Hex(HashText(0, output.string())));
    return absl::OkStatus();
  }
  words.resize(3);
  const std::string fingerprint = FingerprintOf(session_.options());
  const bool has_id = !words[1].empty() && std::ranges::all_of(words[1], absl::ascii_isxdigit);
  const bool same_job = has_id && (words[2] == fingerprint || session_.options().generation.regrouped);
  if (std::error_code ignored; has_id && !same_job) remove_all(SnapshotFolder::PathOf(words[1]), ignored);
  const std::string& id = same_job ? words[1] : origin_;
  folder_ = SnapshotFolder::PathOf(id);
  id_file_ = id_file;
  id_text_ = absl::StrCat(id, " ", fingerprint, "\n");
  return absl::OkStatus();
}

absl::Status SnapshotStore::KeepFolder() {
  if (keeper_ != nullptr) return absl::OkStatus();
  if (std::error_code error; id_file_.empty()) {
    create_directory(folder_, error);
    return error ? absl::ErrnoToStatus(error.value(), "cannot use " + folder_.string()) : absl::OkStatus();
  }
  SLUICE_ASSIGN_OR_RETURN(keeper_, SnapshotFolder::Keep(folder_, origin_, session_.options().timeouts.linger));
  return absl::OkStatus();
}

void SnapshotStore::AssignCopies(const std::vector<std::string>& hosts) {
  std::map<std::string, int> places;
  std::vector<std::vector<int>> by_host;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    const auto [place, fresh] = places.try_emplace(hosts[rank], by_host.size());
    (fresh ? by_host.emplace_back() : by_host[place->second]).push_back(rank);
  }
  const int own = places[hosts[session_.rank()]];
  lodgers_ = by_host[own];
  spans_hosts_ = by_host.size() > 1;
  if (!spans_hosts_) return;
  const std::vector<int>& previous = by_host[(own + by_host.size() - 1) % by_host.size()];
  for (size_t i = 0; i < previous.size(); ++i) {
    if (by_host[own][i % by_host[own].size()] == session_.rank()) wards_.push_back(previous[i]);
    lodgers_.push_back(previous[i]);
  }
}

absl::Status SnapshotStore::Prepare(size_t own_bytes) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> sizes, session_.AllGather(absl::StrCat(own_bytes)));
  const absl::Status status = [&]() -> absl::Status {
    SLUICE_RETURN_IF_ERROR(KeepFolder());
    double needed = 0;
    for (const int rank : lodgers_) {
      if (double bytes = 0; absl::SimpleAtod(sizes[rank], &bytes)) needed += 2 * bytes;
    }
    if (const double room = RoomIn(folder_); room < needed) {
      return absl::ResourceExhaustedError(absl::StrCat("they need ", FormatBytes(needed), " of /dev/shm on ",
                                                       HostName(), ", which can spare ", FormatBytes(room)));
    }
    if (id_file_.empty() || session_.rank() != 0) return absl::OkStatus();
    SLUICE_RETURN_IF_ERROR(CreateFolder(id_file_.parent_path()));
    return WriteFileAtomically(id_file_, id_text_);
  }();
  SLUICE_RETURN_IF_ERROR(AllReduceStatus(session_, status));
  prepared_ = true;
  return absl::OkStatus();
}

absl::Status SnapshotStore::Write(const ShareName& name, absl::FunctionRef<absl::Status(ShareWriter&)> fill) {
  std::vector<ShareName>& names = written_[name.rank];
  const auto old = std::ranges::find_if(names, [&](const ShareName& each) { return each.serial != confirmed_; });
  const fs::path spare = old == names.end() ? fs::path() : folder_ / old->ToString();
  (old == names.end() ? names.emplace_back() : *old) = name;
  SLUICE_ASSIGN_OR_RETURN(ShareWriter writer, ShareWriter::Open(folder_ / name.ToString(), spare));
  return writer.Finish(CatchExceptions([&] { return fill(writer); }));
}

absl::Status SnapshotStore::Confirm(const absl::Status& written) {
  absl::Status all = AllReduceStatus(session_, written);
  if (!all.ok()) prepared_ = false;
  return all;
}

absl::Status SnapshotStore::Put(Snapshot snapshot) {
  if (!prepared_) SLUICE_RETURN_IF_ERROR(Prepare(snapshot.Bytes()));
  // Without their copies, the shares of the last snapshot are written over, and the one before it stays.
  absl::Status copied = Settle();
  SLUICE_RETURN_IF_ERROR(session_.status());
  session_.Work("the copying of its state for a snapshot");
  // Only older shares go, so that a rank that wakes from a freeze cannot remove a later generation's.
  for (const std::string& text : ListFolder(folder_).value_or(std::vector<std::string>())) {
    const std::optional<ShareName> old = ShareName::Parse(text);
    if (std::error_code ignored; old && old->origin != origin_ && old->serial < confirmed_)
      remove(folder_ / text, ignored);
  }
  const ShareName name{++serial_, origin_, snapshot.manifest.step(), session_.world_size(), session_.rank()};
  SLUICE_RETURN_IF_ERROR(Confirm(Write(name, [&](ShareWriter& writer) { return writer.Fill(std::move(snapshot)); })));
  if (!spans_hosts_) {
    confirmed_ = name.serial;
    return absl::OkStatus();
  }
  unconfirmed_ = name.serial;
  copying_ = std::async(std::launch::async, [this, name]() -> absl::StatusOr<absl::Duration> {
    const absl::Duration start = MonotonicNow();
    for (const int ward : wards_) {
      SLUICE_RETURN_IF_ERROR(Write(name.OfRank(ward), [&](ShareWriter& writer) {
        return reader_->Read(ward, name.OfRank(ward), 0, INT64_MAX,
                             [&](std::string_view bytes) { return writer.Append(bytes); });
      }));
    }
    return MonotonicNow() - start;
  });
  return copied;
}

absl::Status SnapshotStore::Settle() {
  if (!unconfirmed_) return absl::OkStatus();
  const int64_t serial = *unconfirmed_;
  unconfirmed_.reset();
  session_.Await("the copying of a snapshot from another host");
  const absl::StatusOr<absl::Duration> copied = copying_.get();
  if (absl::IsUnavailable(copied.status())) return session_.Fail(copied.status());
  SLUICE_RETURN_IF_ERROR(Confirm(copied.status()));
  copy_time_ = *copied;
  confirmed_ = serial;
  return absl::OkStatus();
}

void SnapshotStore::Discard() {
  reader_->Cancel();
  if (copying_.valid()) copying_.wait();
  if (keeper_ != nullptr) keeper_->Remove();
  if (std::error_code ignored; session_.rank() == 0) remove_all(id_file_.empty() ? folder_ : id_file_, ignored);
}

}  // namespace sluice
