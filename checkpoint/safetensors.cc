#include "sluice/checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "ATen/ops/from_blob.h"
#include "absl/log/check.h"
#include "c10/util/accumulate.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;

using Dtype = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<Dtype, 10> kDtypes = {{{"F64", at::kDouble},
                                            {"F32", at::kFloat},
                                            {"F16", at::kHalf},
                                            {"BF16", at::kBFloat16},
                                            {"I64", at::kLong},
                                            {"I32", at::kInt},
                                            {"I16", at::kShort},
                                            {"I8", at::kChar},
                                            {"U8", at::kByte},
                                            {"BOOL", at::kBool}}};

bool IsListOfSizes(const Json& json) {
  return json.is_array() && std::ranges::all_of(json, [](const Json& item) {
           return item.is_number_unsigned() && item.get<int64_t>() >= 0;
         });
}

absl::StatusOr<SafetensorsFile::Entry> ParseEntry(const std::string& name, Json json, std::string_view data) {
  if (!json.is_object() || !json["dtype"].is_string() || !IsListOfSizes(json["shape"]) ||
      !IsListOfSizes(json["data_offsets"]) || json["data_offsets"].size() != 2) {
    return BadInput("the header's entry for ", name, " is malformed");
  }
  const std::string dtype_name = json["dtype"];
  const std::optional<at::ScalarType> dtype = SafetensorsDtype(dtype_name);
  if (!dtype) return BadInput(name, " has the unsupported dtype ", dtype_name);
  const TensorInfo info{name, *dtype, json["shape"].get<std::vector<int64_t>>()};
  const uint64_t begin = json["data_offsets"][0];
  const uint64_t end = json["data_offsets"][1];
  uint64_t size = c10::elementSize(info.dtype);
  bool overflow = false;
  for (const int64_t extent : info.shape) overflow |= __builtin_mul_overflow(size, extent, &size);
  if (overflow || end < begin || end - begin != size)
    return BadInput("the shape of ", name, " does not match its size");
  if (end > data.size())
    return BadInput("truncated: ", name, " ends ", end - data.size(), " bytes past the end of the file");
  return SafetensorsFile::Entry{info, data.substr(begin, size)};
}

absl::StatusOr<std::map<std::string, SafetensorsFile::Entry>> ParseFile(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs"))
    return BadInput("a Git LFS pointer, not the weights; run `git lfs pull`");
  uint64_t header_size = 0;
  if (bytes.size() < sizeof(header_size)) return BadInput("truncated: too short for a safetensors file");
  std::memcpy(&header_size, bytes.data(), sizeof(header_size));
  bytes.remove_prefix(sizeof(header_size));
  if (header_size > kMaxHeaderBytes) return BadInput("not a safetensors file");
  if (header_size > bytes.size()) return BadInput("truncated: the file ends inside its header");
  SLUICE_ASSIGN_OR_RETURN(const Json header, ParseJsonObject(bytes.substr(0, header_size)));
  std::map<std::string, SafetensorsFile::Entry> entries;
  for (const auto& [name, json] : header.items()) {
    if (name == "__metadata__") continue;
    SLUICE_ASSIGN_OR_RETURN(entries[name], ParseEntry(name, json, bytes.substr(header_size)));
  }
  std::vector<const SafetensorsFile::Entry*> in_order;
  for (const auto& [name, entry] : entries) {
    if (!entry.bytes.empty()) in_order.push_back(&entry);
  }
  std::ranges::sort(in_order, {}, [](const auto* entry) { return entry->bytes.data(); });
  const auto overlap = std::ranges::adjacent_find(
      in_order, [](const auto* a, const auto* b) { return a->bytes.data() + a->bytes.size() > b->bytes.data(); });
  if (overlap != in_order.end())
    return BadInput("damaged: the tensors ", overlap[0]->info.name, " and ", overlap[1]->info.name, " overlap");
  return entries;
}

}  // namespace

absl::StatusOr<std::string> SafetensorsName(const TensorInfo& info) {
  const auto* dtype = std::ranges::find(kDtypes, info.dtype, &Dtype::second);
  if (dtype == kDtypes.end()) return BadInput(info.name, " has a dtype that safetensors cannot hold");
  return std::string(dtype->first);
}

std::optional<at::ScalarType> SafetensorsDtype(std::string_view name) {
  const auto* dtype = std::ranges::find(kDtypes, name, &Dtype::first);
  return dtype == kDtypes.end() ? std::nullopt : std::optional(dtype->second);
}

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::filesystem::path& path) {
  SafetensorsFile file;
  file.path_ = path;
  SLUICE_ASSIGN_OR_RETURN(file.file_, MappedFile::Open(path));
  auto entries = ParseFile(file.file_.bytes());
  if (!entries.ok()) return WithContext(entries.status(), path.string());
  file.entries_ = *std::move(entries);
  return file;
}

void SafetensorsFile::CopyTo(const Entry& entry, const at::Tensor& destination) const {
  CHECK(destination.sizes() == at::IntArrayRef(entry.info.shape)) << entry.info.name;
  // Copy a few rows at a time, so that neither the file's pages nor their cast copy add much to the resident memory.
  constexpr int64_t kPieceBytes = 8 << 20;
  const at::Tensor all = destination.dim() == 0 ? destination.unsqueeze(0) : destination;
  if (all.numel() == 0) return;
  const int64_t row_bytes = std::ssize(entry.bytes) / all.size(0);
  const int64_t rows = std::max<int64_t>(1, kPieceBytes / row_bytes);
  for (int64_t first = 0; first < all.size(0); first += rows) {
    const std::string_view piece = entry.bytes.substr(first * row_bytes, rows * row_bytes);
    at::Tensor bytes = at::from_blob(const_cast<char*>(piece.data()), {std::ssize(piece)}, at::kByte);
    // Older safetensors writers do not align tensors, and kernels may assume aligned elements.
    if (reinterpret_cast<uintptr_t>(piece.data()) % c10::elementSize(entry.info.dtype) != 0) bytes = bytes.clone();
    const at::Tensor part = all.slice(0, first, first + rows);
    part.copy_(at::from_blob(bytes.mutable_data_ptr(), part.sizes(), entry.info.dtype));
    file_.Evict(piece);
  }
}

absl::Status WriteSafetensors(const std::filesystem::path& path, const std::vector<TensorInfo>& tensors,
                              const std::function<absl::StatusOr<at::Tensor>(const TensorInfo&)>& fetch) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  uint64_t offset = 0;
  for (const TensorInfo& info : tensors) {
    SLUICE_ASSIGN_OR_RETURN(const std::string dtype, SafetensorsName(info));
    const uint64_t end = offset + c10::multiply_integers(info.shape) * c10::elementSize(info.dtype);
    header[info.name] = {{"dtype", dtype}, {"shape", info.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t size = text.size();

  SLUICE_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(path));
  SLUICE_RETURN_IF_ERROR(file.Append(std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + text));
  for (const TensorInfo& info : tensors) {
    SLUICE_ASSIGN_OR_RETURN(at::Tensor tensor, fetch(info));
    if (tensor.sizes() != at::IntArrayRef(info.shape))
      return absl::FailedPreconditionError(info.name + " no longer has the shape that it was declared with");
    tensor = tensor.to(at::kCPU, info.dtype).contiguous();
    SLUICE_RETURN_IF_ERROR(file.Append({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()}));
  }
  return file.Sync();
}

}  // namespace sluice
