// HTTP and HTTPS downloads through libcurl.

#ifndef SLUICE_MODELS_HF_DOWNLOAD_H_
#define SLUICE_MODELS_HF_DOWNLOAD_H_

#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace sluice {

// Streams the body at an HTTP or HTTPS `url` to `sink`, showing progress under `label`. The bearer `token` may be
// empty, and is not sent on after a redirect to another host. Returns the error of `sink` if it fails, kNotFound for
// HTTP 401, 403 or 404, and kUnavailable if the transfer fails otherwise or stalls for a minute.
absl::Status Download(const std::string& url, const std::string& token, const std::string& label,
                      const std::function<absl::Status(std::string_view)>& sink);

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_DOWNLOAD_H_
