// `sluice doctor`, which tries Sluice on this host and prints a report to attach to a bug.

#ifndef SLUICE_CLI_DOCTOR_H_
#define SLUICE_CLI_DOCTOR_H_

#include <optional>
#include <string>

#include "absl/status/status.h"

namespace sluice {

struct DoctorFlags {
  std::string device = "auto";
  std::optional<int> ranks;
};

// Runs every check, each in processes of its own, and returns an error if any has failed.
absl::Status RunDoctor(const DoctorFlags& flags);

}  // namespace sluice

#endif  // SLUICE_CLI_DOCTOR_H_
