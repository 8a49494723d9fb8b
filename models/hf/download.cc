#include "sluice/models/hf/download.h"

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <system_error>

#include "curl/curl.h"
#include "sluice/base/host.h"
#include "sluice/base/progress_meter.h"
#include "sluice/base/status.h"
#include "sluice/base/version.h"

namespace sluice {
namespace {

struct Transfer {
  const std::function<absl::Status(std::string_view)>& sink;
  ProgressMeter meter;
  absl::Status status;
};

size_t Receive(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  transfer->status = transfer->sink({data, size});
  return transfer->status.ok() ? size : CURL_WRITEFUNC_ERROR;
}

int Report(Transfer* transfer, curl_off_t total, curl_off_t done, curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  transfer->meter.Set(done, total);
  return 0;
}

// Finds the CA certificate bundle. libcurl's own default is a path in the environment that it was built for.
std::optional<std::string> CaBundlePath() {
  for (const char* name : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (std::optional<std::string> given = GetEnv(name)) return given;
  }
  for (const char* path :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}) {
    if (std::error_code ignored; std::filesystem::exists(path, ignored)) return path;
  }
  return std::nullopt;
}

}  // namespace

absl::Status Download(const std::string& url, const std::string& token, const std::string& label,
                      const std::function<absl::Status(std::string_view)>& sink) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(), curl_easy_cleanup);
  if (handle == nullptr) return absl::InternalError("libcurl cannot start");
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(handle.get(), option, value); };
  Transfer transfer{sink, ProgressMeter(label, 0)};
  std::array<char, CURL_ERROR_SIZE> error = {};
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_PROTOCOLS_STR, "http,https");
  set(CURLOPT_USERAGENT, absl::StrCat("sluice/", kVersion).c_str());
  for (const CURLoption option :
       {CURLOPT_FOLLOWLOCATION, CURLOPT_FAILONERROR, CURLOPT_NOSIGNAL, CURLOPT_LOW_SPEED_LIMIT})
    set(option, 1L);
  set(CURLOPT_CONNECTTIMEOUT, 20L);
  set(CURLOPT_LOW_SPEED_TIME, 60L);
  set(CURLOPT_ERRORBUFFER, error.data());
  set(CURLOPT_WRITEFUNCTION, Receive);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, Report);
  set(CURLOPT_XFERINFODATA, &transfer);
  if (const std::optional<std::string> ca_bundle = CaBundlePath()) set(CURLOPT_CAINFO, ca_bundle->c_str());
  if (!token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, token.c_str());
  }
  const CURLcode result = curl_easy_perform(handle.get());
  SLUICE_RETURN_IF_ERROR(transfer.status);
  if (result == CURLE_OK) return absl::OkStatus();
  long code = 0;  // NOLINT(google-runtime-int): libcurl's type.
  curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &code);
  return {code == 401 || code == 403 || code == 404 ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable,
          absl::StrCat("cannot download ", url, ": ", error[0] == 0 ? curl_easy_strerror(result) : error.data())};
}

}  // namespace sluice
