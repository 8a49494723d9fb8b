#include "sluice/models/hf/download.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <system_error>

#include "absl/time/clock.h"
#include "curl/curl.h"
#include "sluice/base/host.h"
#include "sluice/base/progress_meter.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/base/version.h"

namespace sluice {
namespace {

constexpr int kAttempts = 5;
constexpr absl::Duration kLongestWait = absl::Minutes(5);

int64_t ResponseCode(CURL* handle) {
  long code = 0;  // NOLINT(google-runtime-int): libcurl's type.
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &code);
  return code;
}

struct Transfer {
  // A server that ignores the request for a range sends the body from its start.
  int64_t Start() const { return ResponseCode(handle) == 206 ? asked_from : 0; }

  CURL* handle;
  const std::function<absl::Status(std::string_view)>& sink;
  ProgressMeter meter;
  // The offset up to which the sink has the body, and what that was when this attempt began.
  int64_t delivered;
  int64_t asked_from = 0;
  // The bytes of this attempt.
  int64_t received = 0;
  absl::Status status;
};

size_t Receive(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  std::string_view piece(data, size);
  piece.remove_prefix(std::min<size_t>(size, transfer->delivered - transfer->Start() - transfer->received));
  transfer->received += static_cast<int64_t>(size);
  transfer->delivered += std::ssize(piece);
  transfer->status = transfer->sink(piece);
  return transfer->status.ok() ? size : CURL_WRITEFUNC_ERROR;
}

int Report(Transfer* transfer, curl_off_t total, curl_off_t done, curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  transfer->meter.Set(transfer->Start() + done, transfer->Start() + total);
  return 0;
}

absl::StatusCode CodeOfFailure(CURL* handle) {
  using enum absl::StatusCode;
  curl_header* header = nullptr;
  if (curl_easy_header(handle, "X-Error-Code", 0, CURLH_HEADER, -1, &header) == CURLHE_OK &&
      std::string_view(header->value) == "GatedRepo")
    return kPermissionDenied;
  const int64_t code = ResponseCode(handle);
  return code == 401 || code == 403 ? kUnauthenticated
         : code == 404              ? kNotFound
         : code == 416              ? kOutOfRange
                                    : kUnavailable;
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

absl::Status Download(const std::string& url, const std::string& token, const std::string& label, int64_t from,
                      const std::function<absl::Status(std::string_view)>& sink) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(), curl_easy_cleanup);
  if (handle == nullptr) return absl::InternalError("libcurl cannot start");
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(handle.get(), option, value); };
  Transfer transfer{handle.get(), sink, ProgressMeter(label, 0), from};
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
  bool reached = false;
  for (int failures = 0;;) {
    transfer.asked_from = transfer.delivered;
    transfer.received = 0;
    set(CURLOPT_RANGE, transfer.delivered == 0 ? nullptr : absl::StrCat(transfer.delivered, "-").c_str());
    const CURLcode result = curl_easy_perform(handle.get());
    SLUICE_RETURN_IF_ERROR(transfer.status);
    if (result == CURLE_OK) return absl::OkStatus();
    const int64_t code = ResponseCode(handle.get());
    // A host that is offline should fail at once.
    reached = reached || code != 0 || result == CURLE_GOT_NOTHING || result == CURLE_RECV_ERROR;
    failures = transfer.delivered > transfer.asked_from ? 0 : failures + 1;
    if (!reached || failures == kAttempts || (code >= 400 && code < 500 && code != 408 && code != 429))
      return {CodeOfFailure(handle.get()),
              absl::StrCat("cannot download ", url, ": ", error[0] == 0 ? curl_easy_strerror(result) : error.data())};
    curl_off_t asked = 0;
    curl_easy_getinfo(handle.get(), CURLINFO_RETRY_AFTER, &asked);
    const absl::Duration wait =
        asked > 0 ? std::min(absl::Seconds(asked), kLongestWait) : absl::Milliseconds(250 << failures);
    if (wait > absl::Seconds(10)) Warn(absl::StrCat(url, " is busy; trying again in ", absl::FormatDuration(wait)));
    absl::SleepFor(wait);
  }
}

}  // namespace sluice
