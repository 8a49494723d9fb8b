#ifndef SLUICE_MODELS_HF_DOWNLOAD_H_
#define SLUICE_MODELS_HF_DOWNLOAD_H_

#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace sluice {

// Gives `sink` the body of an HTTP or HTTPS address, showing progress under `label`. `token` may be empty, and does not
// follow a redirect to another host. An answer of 401, 403 or 404 is kNotFound, and a transfer that stalls for a minute
// fails.
absl::Status Download(const std::string& url, const std::string& token, const std::string& label,
                      const std::function<absl::Status(std::string_view)>& sink);

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_DOWNLOAD_H_
