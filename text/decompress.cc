#include "sluice/text/decompress.h"

#include <memory>
#include <string>

#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "zlib.h"
#include "zstd.h"

namespace sluice {
namespace {

constexpr int64_t kBlockBytes = 1 << 18;

bool IsGzip(std::string_view start) { return start.starts_with("\x1F\x8B\x08"); }

// Both kinds of file may be several compressed streams in a row.
class Decompressor {
 public:
  explicit Decompressor(bool gzip) : zstd_(gzip ? nullptr : ZSTD_createDCtx(), ZSTD_freeDCtx) {
    // The 16 asks for gzip's header in place of zlib's.
    if (gzip) inflateInit2(&zlib_, 16 + MAX_WBITS);
  }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  ~Decompressor() { inflateEnd(&zlib_); }

  // Consumes some of `input`, and returns at most kBlockBytes of output.
  absl::StatusOr<std::string_view> Next(std::string_view& input) {
    if (zstd_ != nullptr) {
      ZSTD_inBuffer in{input.data(), input.size(), 0};
      ZSTD_outBuffer out{output_.data(), output_.size(), 0};
      const size_t result = ZSTD_decompressStream(zstd_.get(), &out, &in);
      if (ZSTD_isError(result) != 0) return BadInput("cannot decompress it: ", ZSTD_getErrorName(result));
      input.remove_prefix(in.pos);
      ended_ = result == 0;
      return std::string_view(output_).substr(0, out.pos);
    }
    if (ended_) inflateReset(&zlib_);
    zlib_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(input.data()));
    zlib_.avail_in = input.size();
    zlib_.next_out = reinterpret_cast<Bytef*>(output_.data());
    zlib_.avail_out = output_.size();
    const int result = inflate(&zlib_, Z_NO_FLUSH);
    if (result < 0 && result != Z_BUF_ERROR)
      return BadInput("cannot decompress it: ", zlib_.msg == nullptr ? zError(result) : zlib_.msg);
    input.remove_prefix(input.size() - zlib_.avail_in);
    ended_ = result == Z_STREAM_END;
    return std::string_view(output_).substr(0, output_.size() - zlib_.avail_out);
  }

  // Whether the input so far ends with the end of a stream.
  bool ended() const { return ended_; }

 private:
  z_stream zlib_ = {};
  const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> zstd_;
  std::string output_ = std::string(kBlockBytes, '\0');
  bool ended_ = false;
};

}  // namespace

bool IsCompressed(std::string_view start) {
  // The second is a skippable frame, with which pzstd starts its files.
  return IsGzip(start) || start.starts_with("\x28\xB5\x2F\xFD") || start.starts_with("\x50\x2A\x4D\x18");
}

absl::Status ForEachRawBlock(const std::filesystem::path& path,
                             absl::FunctionRef<absl::Status(std::string_view, int64_t)> visit) {
  SLUICE_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  std::unique_ptr<Decompressor> decompressor;
  for (int64_t offset = 0; offset < file.version().size; offset += kBlockBytes) {
    SLUICE_ASSIGN_OR_RETURN(const std::string block, file.Read(offset, kBlockBytes));
    if (offset == 0 && IsCompressed(block)) decompressor = std::make_unique<Decompressor>(IsGzip(block));
    if (decompressor == nullptr) {
      SLUICE_RETURN_IF_ERROR(visit(block, std::ssize(block)));
      continue;
    }
    std::string_view rest = block;
    for (bool more = true; more;) {
      const int64_t before = std::ssize(rest);
      const absl::StatusOr<std::string_view> output = decompressor->Next(rest);
      SLUICE_RETURN_IF_ERROR(WithContext(output.status(), path.string()));
      SLUICE_RETURN_IF_ERROR(visit(*output, before - std::ssize(rest)));
      more = !rest.empty() || (std::ssize(*output) == kBlockBytes && !decompressor->ended());
    }
  }
  if (decompressor != nullptr && !decompressor->ended())
    return BadInput(path.string(), ": truncated: the compressed data does not end");
  return absl::OkStatus();
}

}  // namespace sluice
