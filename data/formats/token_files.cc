#include "sluice/data/formats/token_files.h"

#include <cstring>
#include <map>
#include <string>
#include <system_error>

#include "sluice/base/file.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// An llm.c header starts with one of these two numbers, a version and the token count.
constexpr int32_t kLlmcMagic16 = 20240520;
constexpr int32_t kLlmcMagic32 = 20240801;
constexpr int64_t kLlmcHeaderBytes = 1024;

template <typename T>
T Load(std::string_view bytes, int64_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

}  // namespace

bool IsLlmc(const fs::path& /*path*/, std::string_view start) {
  return start.size() >= 4 && (Load<int32_t>(start, 0) == kLlmcMagic16 || Load<int32_t>(start, 0) == kLlmcMagic32);
}

absl::StatusOr<TokenLayout> LlmcLayout(const fs::path& /*path*/, std::string_view bytes) {
  if (!IsLlmc({}, bytes)) return BadInput("not an llm.c shard: the magic number is missing");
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
  return TokenLayout{kLlmcHeaderBytes, width};
}

bool IsMegatron(const fs::path& path, std::string_view /*start*/) {
  std::error_code ignored;
  return exists(fs::path(path).replace_extension(".idx"), ignored);
}

// The .idx file beside a Megatron .bin file has a header of 34 bytes, and then the length of each sequence.
absl::StatusOr<TokenLayout> MegatronLayout(const fs::path& path, std::string_view bytes) {
  const fs::path index_path = fs::path(path).replace_extension(".idx");
  const int64_t size = std::ssize(bytes);
  constexpr int64_t kHeaderBytes = 34;
  SLUICE_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(index_path));
  const std::string_view index = file.bytes();
  const std::string name = index_path.filename();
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
  if (promised * width->second == size) return TokenLayout{0, width->second};
  return BadInput(promised * width->second > size ? "truncated" : "too long", ": ", name, " promises ", promised,
                  " tokens in ", promised * width->second, " bytes, but it has ", size);
}

absl::StatusOr<TokenLayout> Uint16Layout(const fs::path& /*path*/, std::string_view bytes) {
  if (bytes.size() % 2 != 0) return BadInput("truncated: 16-bit tokens cannot fill an odd number of bytes");
  return TokenLayout{0, 2};
}

}  // namespace sluice
