#include "sluice/checkpoint/checkpoint.h"

#include <algorithm>
#include <optional>
#include <system_error>

#include "ATen/ops/empty.h"
#include "c10/util/accumulate.h"
#include "sluice/base/status.h"
#include "sluice/checkpoint/manifest.h"
#include "sluice/comm/sharding/partition.h"
#include "sluice/rpc/agree.h"

namespace sluice {
namespace {

using Manifest = proto::Manifest;

Partition PartitionOf(const Manifest::Tensor& tensor) {
  const Manifest::Tensor::Partition& saved = tensor.partition();
  if (saved.first_section() == 0) return {saved.dim(), saved.sections(), saved.unit()};
  return {saved.dim(), int64_t{1} + saved.other_sections(), saved.unit(), saved.first_section()};
}

int PartsOf(const Manifest::Tensor& tensor) { return tensor.has_partition() ? tensor.partition().parts() : 1; }

std::vector<int64_t> ShapeOfPart(const Manifest::Tensor& tensor, const TensorInfo& info, int part) {
  return tensor.has_partition() ? PartitionOf(tensor).LocalShape(info.shape, part, PartsOf(tensor)) : info.shape;
}

std::optional<TensorInfo> InfoOf(const Manifest::Tensor& tensor) {
  const std::optional<at::ScalarType> dtype = SafetensorsDtype(tensor.dtype());
  if (!dtype) return std::nullopt;
  TensorInfo info{tensor.name(), *dtype, {tensor.shape().begin(), tensor.shape().end()}};
  int64_t size = 1;
  for (const int64_t extent : info.shape) {
    if (extent < 0 || __builtin_mul_overflow(size, std::max<int64_t>(1, extent), &size)) return std::nullopt;
  }
  if (!tensor.has_partition()) return info;
  const Partition partition = PartitionOf(tensor);
  if (PartsOf(tensor) < 1 || __builtin_add_overflow(partition.sections, partition.first_section, &size) ||
      __builtin_mul_overflow(size, partition.unit, &size) || !partition.Check(info.shape, PartsOf(tensor)).ok()) {
    return std::nullopt;
  }
  return info;
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (!exists(folder, ignored) && std::filesystem::exists(folder.string() + kReplacedMark, ignored))
    return Open(folder.string() + kReplacedMark);
  if (!is_directory(folder, ignored))
    return BadInput(folder.string(), ": No such folder; a checkpoint is a folder with ", kManifestFile, " in it");
  Checkpoint checkpoint;
  checkpoint.folder_ = folder;
  SLUICE_ASSIGN_OR_RETURN(checkpoint.manifest_, ReadManifest(folder));
  SLUICE_RETURN_IF_ERROR(AsDataLoss(checkpoint.Index()));
  return checkpoint;
}

absl::StatusOr<Checkpoint> Checkpoint::OpenVerified(Session& session, const std::filesystem::path& folder) {
  session.Work("the checking of " + folder.string());
  absl::StatusOr<Checkpoint> checkpoint = Open(folder);
  absl::Status status = checkpoint.status();
  // AllReduceStatus() reports the lowest failing rank. So this message is seen only if rank 0 succeeded, which puts the
  // fault on this rank's host.
  if (!status.ok() && session.rank() != 0)
    status = BadInput("the ranks do not see the same checkpoint: ", status.message());
  SLUICE_RETURN_IF_ERROR(AllReduceStatus(session, status));
  SLUICE_RETURN_IF_ERROR(AllReduceStatus(session, checkpoint->Verify(session.rank(), session.world_size())));
  return checkpoint;
}

absl::StatusOr<Checkpoint> Checkpoint::FromPieces(const std::string& label, Manifest manifest,
                                                  std::map<std::string, std::string> files, PieceReader reader) {
  Checkpoint checkpoint;
  checkpoint.folder_ = label;
  checkpoint.manifest_ = std::move(manifest);
  checkpoint.files_ = std::move(files);
  checkpoint.reader_ = std::move(reader);
  SLUICE_RETURN_IF_ERROR(AsDataLoss(checkpoint.Index()));
  return checkpoint;
}

absl::Status Checkpoint::Index() {
  const std::string manifest = folder_ / kManifestFile;
  for (const Manifest::Tensor& tensor : manifest_.tensors()) {
    const std::optional<TensorInfo> info = InfoOf(tensor);
    if (!info || !stored_.try_emplace({tensor.name(), ""}, tensor, *info).second)
      return BadInput(manifest, ": the entry for ", tensor.name(), " is malformed");
    tensors_.push_back(*info);
  }
  for (const Manifest::Slot& slot : manifest_.slots()) {
    const std::optional<TensorInfo> info = InfoOf(slot.layout());
    if (!info || !stored_.contains({info->name, ""}) ||
        !stored_.try_emplace({info->name, slot.name()}, slot.layout(), *info).second)
      return BadInput(manifest, ": the entry for the ", slot.name(), " of ", slot.layout().name(), " is malformed");
  }
  for (int index = 0; index < manifest_.pieces_size(); ++index) {
    const Manifest::Piece& piece = manifest_.pieces(index);
    const auto whole = stored_.find({piece.tensor(), ""});
    if (whole == stored_.end() || piece.start() < 0 || piece.end() <= piece.start())
      return BadInput(manifest, ": a piece of ", piece.tensor(), " is malformed");
    Stored& stored =
        stored_.try_emplace({piece.tensor(), piece.slot()}, whole->second.layout, whole->second.info).first->second;
    if (!reader_) SLUICE_RETURN_IF_ERROR(FindInShard(piece, stored.info.dtype));
    stored.pieces.push_back(index);
  }
  for (auto& [key, stored] : stored_) SLUICE_RETURN_IF_ERROR(CheckCover(key.first, stored));
  return absl::OkStatus();
}

absl::Status Checkpoint::FindInShard(const Manifest::Piece& piece, at::ScalarType dtype) {
  if (!shards_.contains(piece.file())) {
    SLUICE_ASSIGN_OR_RETURN(shards_[piece.file()], SafetensorsFile::Open(folder_ / piece.file()));
  }
  const SafetensorsFile& shard = shards_[piece.file()];
  const auto entry = shard.entries().find(KeyOf(piece));
  if (entry != shard.entries().end() && entry->second.info.dtype == dtype &&
      entry->second.info.shape == std::vector{piece.end() - piece.start()})
    return absl::OkStatus();
  return BadInput(shard.path().string(), ": lacks the piece of ", KeyOf(piece), " that the manifest lists");
}

// Sorts `stored.pieces` by tensor-parallel shard and offset, and checks that they cover the tensor exactly once.
absl::Status Checkpoint::CheckCover(const std::string& name, Stored& stored) const {
  const Manifest::Tensor& tensor = stored.layout;
  const TensorInfo& info = stored.info;
  const auto place = [&](int index) {
    return std::pair(manifest_.pieces(index).part(), manifest_.pieces(index).start());
  };
  std::ranges::sort(stored.pieces, {}, place);
  std::pair<int, int64_t> next(c10::multiply_integers(info.shape) == 0 ? PartsOf(tensor) : 0, 0);
  bool tiled = true;
  for (const int index : stored.pieces) {
    tiled = tiled && place(index) == next && next.first < PartsOf(tensor);
    if (!tiled) break;
    next.second = manifest_.pieces(index).end();
    if (next.second == c10::multiply_integers(ShapeOfPart(tensor, info, next.first))) next = {next.first + 1, 0};
  }
  if (tiled && next.first == PartsOf(tensor)) return absl::OkStatus();
  return BadInput((folder_ / kManifestFile).string(), ": the pieces of ", name, " do not cover it");
}

const SafetensorsFile::Entry& Checkpoint::EntryOf(const Manifest::Piece& piece) const {
  return shards_.at(piece.file()).entries().at(KeyOf(piece));
}

absl::Status Checkpoint::Verify(int share, int shares) const {
  for (int index = share; !reader_ && index < manifest_.pieces_size(); index += shares) {
    const Manifest::Piece& piece = manifest_.pieces(index);
    const SafetensorsFile& shard = shards_.at(piece.file());
    if (Crc32c(EntryOf(piece).bytes) != piece.crc32c())
      return absl::DataLossError(
          absl::StrCat(shard.path().string(), ": ", KeyOf(piece), " does not match its checksum"));
    shard.Evict(EntryOf(piece));
  }
  return share == 0 ? ReadFiles().status() : absl::OkStatus();
}

const TensorInfo* Checkpoint::Find(const std::string& name, const std::string& slot) const {
  const auto found = stored_.find({name, slot});
  return found == stored_.end() ? nullptr : &found->second.info;
}

std::vector<std::string> Checkpoint::SlotsOf(const std::string& name) const {
  std::vector<std::string> slots;
  for (auto next = stored_.upper_bound({name, ""}); next != stored_.end() && next->first.first == name; ++next)
    slots.push_back(next->first.second);
  return slots;
}

at::Tensor Checkpoint::Read(const std::string& name, const std::string& slot) const {
  const Stored& stored = stored_.at({name, slot});
  const Manifest::Tensor& tensor = stored.layout;
  const TensorInfo& info = stored.info;
  at::Tensor whole = at::empty(info.shape, info.dtype);
  at::Tensor part = whole;
  for (const int index : stored.pieces) {
    const Manifest::Piece& piece = manifest_.pieces(index);
    const bool cut = PartsOf(tensor) > 1;
    if (cut && piece.start() == 0) part = at::empty(ShapeOfPart(tensor, info, piece.part()), info.dtype);
    const at::Tensor room = part.view(-1).slice(0, piece.start(), piece.end());
    reader_ ? reader_(index, piece, room) : shards_.at(piece.file()).CopyTo(EntryOf(piece), room);
    if (cut && piece.end() == part.numel()) PartitionOf(tensor).Place(part, whole, piece.part(), PartsOf(tensor));
  }
  return whole;
}

absl::StatusOr<std::map<std::string, std::string>> Checkpoint::ReadFiles() const {
  std::map<std::string, std::string> files = files_;
  for (const Manifest::File& listed : manifest_.files()) {
    const std::filesystem::path path = folder_ / kFilesFolder / listed.name();
    const absl::StatusOr<MappedFile> file = MappedFile::Open(path);
    SLUICE_RETURN_IF_ERROR(AsDataLoss(file.status()));
    if (Crc32c(file->bytes()) != listed.crc32c())
      return absl::DataLossError(path.string() + ": does not match its checksum");
    files[listed.name()] = file->bytes();
  }
  return files;
}

}  // namespace sluice
