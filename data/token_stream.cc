#include "sluice/data/token_stream.h"

#include <algorithm>
#include <cstring>
#include <string_view>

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
  Part part{.path = source.path};
  SLUICE_ASSIGN_OR_RETURN(part.file, MappedFile::Open(source.path));
  const std::string_view bytes = part.file.bytes();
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
    const auto read = part->token_bytes == 1   ? ReadAs<uint8_t>
                      : part->token_bytes == 2 ? ReadAs<uint16_t>
                      : part->token_bytes == 4 ? ReadAs<uint32_t>
                                               : ReadAs<int64_t>;
    read(part->file.bytes().substr(part->header_bytes + offset * part->token_bytes), piece);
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
