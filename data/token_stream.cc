#include "sluice/data/token_stream.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <string_view>

#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr int64_t kCheckedAtStart = int64_t{1} << 28;
constexpr int64_t kLlmcHeaderBytes = 1024;

template <typename T>
T Load(std::string_view bytes, int64_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void Widen(std::string_view bytes, std::span<int64_t> out) {
  for (int64_t i = 0; i < std::ssize(out); ++i) out[i] = Load<T>(bytes, i);
}

// The bytes per token of a sound shard.
absl::StatusOr<int64_t> CheckLlmc(std::string_view bytes) {
  if (!HasLlmcMagic(bytes)) return BadInput("not an llm.c shard: the magic number is missing");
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
  return width;
}

// The bytes per token of the .bin file of that size, by the .idx file beside it: a header of 34 bytes, then the length
// of each sequence.
absl::StatusOr<int64_t> CheckMegatron(std::filesystem::path path, int64_t size) {
  constexpr int64_t kHeaderBytes = 34;
  SLUICE_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path.replace_extension(".idx")));
  const std::string_view index = file.bytes();
  const std::string name = path.filename();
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
  if (promised * width->second == size) return width->second;
  return BadInput(promised * width->second > size ? "truncated" : "too long", ": ", name, " promises ", promised,
                  " tokens in ", promised * width->second, " bytes, but it has ", size);
}

}  // namespace

absl::StatusOr<TokenStream::Part> TokenStream::OpenPart(const DataFile& source) {
  Part part{.path = source.path};
  SLUICE_ASSIGN_OR_RETURN(part.file, MappedFile::Open(source.path));
  const std::string_view bytes = part.file.bytes();
  const absl::StatusOr<int64_t> width = source.format == "llmc"       ? CheckLlmc(bytes)
                                        : source.format == "megatron" ? CheckMegatron(source.path, std::ssize(bytes))
                                        : source.format == "uint16"   ? 2
                                                                      : 1;
  SLUICE_ASSIGN_OR_RETURN(part.token_bytes, width.ok() ? width : WithContext(width.status(), source.path.string()));
  if (std::ssize(bytes) % part.token_bytes != 0)
    return BadInput(source.path.string(), ": truncated: 16-bit tokens cannot fill an odd number of bytes");
  part.header_bytes = source.format == "llmc" ? kLlmcHeaderBytes : 0;
  part.count = (std::ssize(bytes) - part.header_bytes) / part.token_bytes;
  return part;
}

absl::StatusOr<TokenStream> TokenStream::Open(const std::vector<DataFile>& files, int64_t vocabulary_size) {
  TokenStream tokens;
  tokens.vocabulary_size_ = vocabulary_size;
  for (const DataFile& file : files) {
    SLUICE_ASSIGN_OR_RETURN(Part part, OpenPart(file));
    part.first = tokens.parts_.empty() ? 0 : tokens.size();
    tokens.parts_.push_back(std::move(part));
  }
  SLUICE_RETURN_IF_ERROR(tokens.CheckStart());
  return tokens;
}

TokenStream TokenStream::Of(const TokenCache& cache, int64_t vocabulary_size) {
  TokenStream tokens;
  tokens.vocabulary_size_ = vocabulary_size;
  tokens.parts_.push_back(
      {.path = cache.path(), .file = cache.file(), .token_bytes = 4, .count = cache.summary().numbers});
  return tokens;
}

absl::Status TokenStream::CheckStart() const {
  std::vector<int64_t> buffer(1 << 16);
  for (const Part& part : parts_) {
    if (part.token_bytes < 4 && vocabulary_size_ >= int64_t{1} << (8 * part.token_bytes)) continue;
    const int64_t end = std::min(part.first + part.count, kCheckedAtStart);
    for (int64_t first = part.first; first < end; first += std::ssize(buffer)) {
      SLUICE_RETURN_IF_ERROR(Read(first, std::span(buffer).first(std::min(std::ssize(buffer), end - first))));
    }
  }
  return absl::OkStatus();
}

absl::Status TokenStream::Read(int64_t first, std::span<int64_t> out) const {
  for (auto part = std::ranges::upper_bound(parts_, first, {}, &Part::first) - 1; !out.empty(); ++part) {
    const int64_t offset = first - part->first;
    const std::span<int64_t> piece = out.first(std::min(std::ssize(out), part->count - offset));
    const auto widen = part->token_bytes == 1   ? Widen<uint8_t>
                       : part->token_bytes == 2 ? Widen<uint16_t>
                       : part->token_bytes == 4 ? Widen<uint32_t>
                                                : Widen<int64_t>;
    widen(part->file.bytes().substr(part->header_bytes + offset * part->token_bytes), piece);
    part->file.Release();
    const auto outside =
        std::ranges::find_if(piece, [&](int64_t token) { return token < 0 || token >= vocabulary_size_; });
    if (outside != piece.end()) {
      return BadInput(part->path.string(), ": token ", *outside, " at position ", offset + (outside - piece.begin()),
                      " is outside the model's vocabulary of ", vocabulary_size_);
    }
    first += std::ssize(piece);
    out = out.subspan(piece.size());
  }
  return absl::OkStatus();
}

}  // namespace sluice
