#include "sluice/data/token_stream.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "absl/crc/crc32c.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr int64_t kCheckedAtStart = int64_t{1} << 28;

template <typename T>
void ReadAs(std::string_view bytes, std::span<int64_t> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    T token;
    std::memcpy(&token, bytes.data() + i * sizeof(T), sizeof(T));
    out[i] = token;
  }
}

}  // namespace

absl::StatusOr<TokenStream::Part> TokenStream::OpenPart(const DataFile& source) {
  SLUICE_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(source.path));
  Part part{.path = source.path, .version = file.version()};
  SLUICE_ASSIGN_OR_RETURN(const MappedFile mapped, MappedFile::Open(source.path));
  const std::string_view bytes = mapped.bytes();
  const absl::StatusOr<TokenLayout> layout = source.format->layout(source.path, bytes);
  SLUICE_RETURN_IF_ERROR(WithContext(layout.status(), source.path.string()));
  part.header_bytes = layout->header_bytes;
  part.token_bytes = layout->token_bytes;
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

absl::StatusOr<TokenStream> TokenStream::Of(const TokenCache& cache, int64_t vocabulary_size) {
  TokenStream tokens;
  tokens.vocabulary_size_ = vocabulary_size;
  tokens.checksum_ = cache.summary().checksum;
  SLUICE_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(cache.path()));
  tokens.parts_.push_back({.path = cache.path(),
                           .version = file.version(),
                           .file = file,
                           .token_bytes = 4,
                           .count = cache.summary().numbers});
  return tokens;
}

absl::Status TokenStream::CheckStart() {
  std::vector<int64_t> tokens;
  std::vector<int32_t> narrow;
  absl::crc32c_t checksum{0};
  const int64_t end = std::min(size(), kCheckedAtStart);
  for (int64_t first = 0; first < end; first += std::ssize(tokens)) {
    tokens.resize(std::min<int64_t>(1 << 16, end - first));
    SLUICE_RETURN_IF_ERROR(Read(first, tokens));
    narrow.assign(tokens.begin(), tokens.end());
    checksum =
        absl::ExtendCrc32c(checksum, {reinterpret_cast<const char*>(narrow.data()), narrow.size() * sizeof(int32_t)});
  }
  checksum_ = static_cast<uint32_t>(checksum);
  return absl::OkStatus();
}

absl::StatusOr<std::string> TokenStream::BytesOf(const Part& part, int64_t first, int64_t count) {
  SLUICE_ASSIGN_OR_RETURN(const InputFile file, part.file ? *part.file : InputFile::Open(part.path));
  SLUICE_ASSIGN_OR_RETURN(std::string bytes,
                          file.Read(part.header_bytes + first * part.token_bytes, count * part.token_bytes));
  if (file.version() == part.version && std::ssize(bytes) == count * part.token_bytes) return bytes;
  return BadInput(part.path.string(), ": has changed while the job was reading it");
}

absl::Status TokenStream::Read(int64_t first, std::span<int64_t> out) const {
  for (auto part = std::ranges::upper_bound(parts_, first, {}, &Part::first) - 1; !out.empty(); ++part) {
    const int64_t offset = first - part->first;
    const std::span<int64_t> piece = out.first(std::min(std::ssize(out), part->count - offset));
    const auto read = part->token_bytes == 1   ? ReadAs<uint8_t>
                      : part->token_bytes == 2 ? ReadAs<uint16_t>
                      : part->token_bytes == 4 ? ReadAs<uint32_t>
                                               : ReadAs<int64_t>;
    SLUICE_ASSIGN_OR_RETURN(const std::string bytes, BytesOf(*part, offset, std::ssize(piece)));
    read(bytes, piece);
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
