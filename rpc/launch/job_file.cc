#include "sluice/rpc/launch/job_file.h"

#include <sys/random.h>

#include <algorithm>
#include <array>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "sluice/base/file.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"

namespace sluice {

std::string NewToken() {
  std::array<char, 32> bytes;
  CHECK_EQ(getrandom(bytes.data(), bytes.size(), 0), std::ssize(bytes));
  return absl::BytesToHexString({bytes.data(), bytes.size()});
}

absl::Status CheckTokenText(const std::string& token) {
  if (std::ranges::all_of(token, absl::ascii_isgraph)) return absl::OkStatus();
  return BadInput(kTokenVariable, " may hold only printable ASCII characters, without spaces");
}

absl::StatusOr<JobFile> JobFile::Read(const std::filesystem::path& folder) {
  SLUICE_ASSIGN_OR_RETURN(Json json, ReadJsonObject(PathIn(folder)));
  if (!json["address"].is_string() || !json["token"].is_string()) {
    return BadInput(PathIn(folder).string(), ": lacks the address or the token");
  }
  const auto path = [&](const char* key) { return json[key].is_string() ? json[key].get<std::string>() : ""; };
  return JobFile{json["address"], json["token"], {path("tls_certificate"), path("tls_key"), path("tls_authority")}};
}

absl::Status JobFile::Write(const std::filesystem::path& folder) const {
  Json json = {{"address", address}, {"token", token}};
  if (std::error_code ignored; !tls.empty()) {
    json["tls_certificate"] = absolute(tls.certificate, ignored);
    json["tls_key"] = absolute(tls.key, ignored);
    json["tls_authority"] = absolute(tls.authority, ignored);
  }
  return WriteFileAtomically(PathIn(folder), ToText(json) + "\n", 0600);
}

}  // namespace sluice
