// The layouts of files that hold token ids.

#ifndef SLUICE_DATA_FORMATS_TOKEN_FILES_H_
#define SLUICE_DATA_FORMATS_TOKEN_FILES_H_

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"

namespace sluice {

// Where the little-endian tokens lie in a file.
struct TokenLayout {
  int64_t header_bytes = 0;
  int64_t token_bytes = 1;
};

// These judge a file by its path and its first bytes.
bool IsLlmc(const std::filesystem::path& path, std::string_view start);
bool IsMegatron(const std::filesystem::path& path, std::string_view start);

// These check the whole file's `bytes`, and return where its tokens are.
absl::StatusOr<TokenLayout> LlmcLayout(const std::filesystem::path& path, std::string_view bytes);
absl::StatusOr<TokenLayout> MegatronLayout(const std::filesystem::path& path, std::string_view bytes);
absl::StatusOr<TokenLayout> Uint16Layout(const std::filesystem::path& path, std::string_view bytes);

}  // namespace sluice

#endif  // SLUICE_DATA_FORMATS_TOKEN_FILES_H_
