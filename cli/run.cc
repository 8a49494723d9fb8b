#include "sluice/cli/run.h"

#include <filesystem>
#include <utility>

#include "sluice/base/status.h"
#include "sluice/cli/supervisor.h"
#include "sluice/trainer/job.h"

namespace sluice {

absl::Status RunLocally(const std::string& config_file, const std::vector<std::string>& overrides) {
  SLUICE_ASSIGN_OR_RETURN(LoadedConfig config, LoadConfig(config_file, overrides));
  if (std::error_code ignored; !is_regular_file(config.file, ignored)) {
    return BadInput(config_file, ": not a regular file, so the workers cannot each read it");
  }
  SLUICE_ASSIGN_OR_RETURN(const Job job, Job::Resolve(std::move(config), std::nullopt));
  std::vector<std::string> arguments = {"worker", "--", config_file};
  arguments.insert(arguments.end(), overrides.begin(), overrides.end());
  return Supervise(arguments, job.world_size());
}

}  // namespace sluice
