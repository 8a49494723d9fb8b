#include "sluice/rpc/tls_files.h"

#include <string_view>

#include "absl/strings/match.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

absl::StatusOr<std::string> ReadPem(const std::filesystem::path& path, std::string_view label) {
  if (path.empty()) return BadInput("mutual TLS needs a certificate, a private key and a CA certificate");
  SLUICE_ASSIGN_OR_RETURN(std::string text, ReadFile(path, size_t{1} << 20));
  if (!absl::StrContains(text, absl::StrCat(label, "-----")) || absl::StrContains(text, "ENCRYPTED"))
    return BadInput(path.string(), ": holds no unencrypted ", label, " in PEM form");
  return text;
}

}  // namespace

absl::StatusOr<TlsTexts> ReadTls(const TlsFiles& tls) {
  TlsTexts texts;
  SLUICE_ASSIGN_OR_RETURN(texts.certificate, ReadPem(tls.certificate, "CERTIFICATE"));
  SLUICE_ASSIGN_OR_RETURN(texts.key, ReadPem(tls.key, "PRIVATE KEY"));
  SLUICE_ASSIGN_OR_RETURN(texts.authority, ReadPem(tls.authority, "CERTIFICATE"));
  return texts;
}

}  // namespace sluice
