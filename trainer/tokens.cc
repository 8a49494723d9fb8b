#include "sluice/trainer/tokens.h"

#include <glob.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr int64_t kCheckedAtStart = int64_t{1} << 28;
constexpr int64_t kLlmcHeaderBytes = 1024;
// An llm.c header starts with its magic number, a version and the token count.
constexpr int32_t kLlmcMagic16 = 20240520;
constexpr int32_t kLlmcMagic32 = 20240801;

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

bool HasLlmcMagic(std::string_view bytes) {
  return bytes.size() >= 4 && (Load<int32_t>(bytes, 0) == kLlmcMagic16 || Load<int32_t>(bytes, 0) == kLlmcMagic32);
}

absl::StatusOr<std::vector<std::filesystem::path>> ListFiles(const std::filesystem::path& path) {
  std::vector<std::filesystem::path> files;
  std::error_code error;
  if (is_directory(path, error)) {
    for (std::filesystem::recursive_directory_iterator entry(path, error), end; !error && entry != end;
         entry.increment(error)) {
      std::error_code ignored;
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory(ignored)) {
        files.push_back(*entry);
      }
    }
    if (error) return BadInput(path.string(), ": ", error.message());
    if (files.empty()) return BadInput(path.string(), ": the folder holds no file");
  } else if (exists(path, error) || path.string().find_first_of("*?[") == std::string::npos) {
    files.push_back(path);
  } else {
    glob_t matches = {};
    if (glob(path.c_str(), GLOB_NOSORT, nullptr, &matches) == 0)
      files.assign(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
    globfree(&matches);
    if (files.empty()) return BadInput(path.string(), ": no file matches");
  }
  std::ranges::sort(files);
  return files;
}

absl::StatusOr<std::string> GuessFormat(const std::filesystem::path& path, std::string_view bytes) {
  if (HasLlmcMagic(bytes)) return "llmc";
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  if (extension == ".jsonl") return "jsonl";
  if (std::error_code ignored; exists(std::filesystem::path(path).replace_extension(".idx"), ignored))
    return "megatron";
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) return BadInput("UTF-16 text; save it as UTF-8");
  if (extension == ".bin" || bytes.substr(0, 65536).find('\0') != std::string_view::npos) {
    return BadInput("neither text nor an llm.c shard; for 16-bit tokens without a header, set data.format to uint16");
  }
  return "text";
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

}  // namespace

absl::StatusOr<Tokens::Part> Tokens::OpenPart(const LoadedConfig& config, const std::filesystem::path& path) {
  Part part{.path = path};
  SLUICE_ASSIGN_OR_RETURN(part.file, MappedFile::Open(path));
  const std::string_view bytes = part.file.bytes();
  const auto refuse = [&](std::string_view cause) { return BadInput(path.string(), ": ", cause); };
  const proto::DataConfig& data = config.values.data();
  const absl::StatusOr<std::string> format = data.format() == "auto" ? GuessFormat(path, bytes) : data.format();
  if (!format.ok()) return refuse(format.status().message());
  if (*format == "llmc") {
    const absl::StatusOr<int64_t> width = CheckLlmc(bytes);
    if (!width.ok()) return refuse(width.status().message());
    part.header_bytes = kLlmcHeaderBytes;
    part.token_bytes = *width;
  } else if (HasLlmcMagic(bytes)) {
    return refuse("an llm.c shard, but data.format is " + *format);
  } else if (*format == "uint16") {
    if (bytes.size() % 2 != 0) return refuse("truncated: 16-bit tokens cannot fill an odd number of bytes");
    part.token_bytes = 2;
  } else if (*format != "text") {
    return refuse("the " + *format + " format is not supported yet; use text, an llm.c shard or uint16 tokens");
  } else if (data.tokenizer() != "bytes") {
    return refuse(
        "text needs data.tokenizer set to bytes, since a model's tokenizer.json is not supported yet; for the "
        "model's own tokens, give an llm.c shard or uint16 tokens");
  }
  part.count = (std::ssize(bytes) - part.header_bytes) / part.token_bytes;
  return part;
}

absl::StatusOr<Tokens> Tokens::Open(const LoadedConfig& config, int64_t vocabulary_size) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::filesystem::path> files, ListFiles(config.values.data().path()));
  Tokens tokens;
  tokens.vocabulary_size_ = vocabulary_size;
  for (const std::filesystem::path& path : files) {
    SLUICE_ASSIGN_OR_RETURN(Part part, OpenPart(config, path));
    if (!tokens.parts_.empty()) {
      const Part& first = tokens.parts_.front();
      if ((first.token_bytes == 1) != (part.token_bytes == 1)) {
        return BadInput(first.path.string(), " and ", path.string(),
                        " mix text with tokens; narrow data.path with a glob");
      }
      part.first = tokens.size();
    }
    tokens.parts_.push_back(std::move(part));
  }
  SLUICE_RETURN_IF_ERROR(tokens.CheckStart());
  return tokens;
}

absl::Status Tokens::CheckStart() const {
  std::vector<int64_t> buffer(4096);
  for (const Part& part : parts_) {
    if (vocabulary_size_ >= int64_t{1} << (8 * part.token_bytes)) continue;
    const int64_t end = std::min(part.first + part.count, kCheckedAtStart);
    for (int64_t first = part.first; first < end; first += std::ssize(buffer)) {
      SLUICE_RETURN_IF_ERROR(Read(first, std::span(buffer).first(std::min(std::ssize(buffer), end - first))));
    }
    part.file.Evict(part.file.bytes());
  }
  return absl::OkStatus();
}

absl::Status Tokens::Read(int64_t first, std::span<int64_t> out) const {
  for (auto part = std::ranges::upper_bound(parts_, first, {}, &Part::first) - 1; !out.empty(); ++part) {
    const int64_t offset = first - part->first;
    const std::span<int64_t> piece = out.first(std::min(std::ssize(out), part->count - offset));
    const auto widen = part->token_bytes == 1   ? Widen<uint8_t>
                       : part->token_bytes == 2 ? Widen<uint16_t>
                                                : Widen<uint32_t>;
    widen(part->file.bytes().substr(part->header_bytes + offset * part->token_bytes), piece);
    const auto outside = std::ranges::find_if(piece, [&](int64_t token) { return token >= vocabulary_size_; });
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
