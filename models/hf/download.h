// HTTP and HTTPS downloads through libcurl.

#ifndef SLUICE_MODELS_HF_DOWNLOAD_H_
#define SLUICE_MODELS_HF_DOWNLOAD_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace sluice {

// Streams the body at an HTTP or HTTPS `url` to `sink`, from byte `from` on, showing progress under `label`. After HTTP
// 429, a server's error or a broken transfer, it waits and goes on from where it was. The bearer `token` may be empty,
// and is not sent on after a redirect to another host.
//
// Returns the error of `sink` if it fails, kPermissionDenied if the server says that the repository is gated,
// kUnauthenticated for another HTTP 401 or 403, kNotFound for 404, kOutOfRange if the body ends before `from`, and
// kUnavailable if the server cannot be reached or five attempts in a row bring nothing.
absl::Status Download(const std::string& url, const std::string& token, const std::string& label, int64_t from,
                      const std::function<absl::Status(std::string_view)>& sink);

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_DOWNLOAD_H_
