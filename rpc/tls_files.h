// The certificate files for mutual TLS between the job's gRPC clients and servers.
#ifndef SLUICE_RPC_TLS_FILES_H_
#define SLUICE_RPC_TLS_FILES_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace sluice {

// PEM files for mutual TLS on the control plane: all three, or none. Each side's certificate must be signed by the
// authority, and a server's must have the DNS name "sluice", whatever its host.
struct TlsFiles {
  bool empty() const { return certificate.empty() && key.empty() && authority.empty(); }

  std::filesystem::path certificate;
  std::filesystem::path key;
  std::filesystem::path authority;
};

// The contents of the three PEM files in TlsFiles.
struct TlsTexts {
  std::string certificate;
  std::string key;
  std::string authority;
};

// Reads the three files. Returns kInvalidArgument unless each holds unencrypted PEM data of the expected kind.
absl::StatusOr<TlsTexts> ReadTls(const TlsFiles& tls);
inline absl::Status CheckTls(const TlsFiles& tls) { return tls.empty() ? absl::OkStatus() : ReadTls(tls).status(); }

}  // namespace sluice

#endif  // SLUICE_RPC_TLS_FILES_H_
