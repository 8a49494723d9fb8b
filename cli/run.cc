#include "sluice/cli/run.h"

#include <utility>

#include "sluice/base/status.h"
#include "sluice/cli/supervisor/supervisor.h"

namespace sluice {

absl::Status RunLocally(std::vector<std::string> command, const std::string& config_file,
                        const std::vector<std::string>& overrides, JobSpec::Purpose purpose) {
  if (config_file.ends_with(".py"))
    return BadInput(config_file, ": a script needs `sluice run` from the Python package; see docs/python.md");
  SLUICE_ASSIGN_OR_RETURN(LoadedConfig config, LoadConfig(config_file, overrides));
  if (std::error_code ignored; !is_regular_file(config.file, ignored)) {
    return BadInput(config_file, ": not a regular file, so the workers cannot each read it");
  }
  SLUICE_ASSIGN_OR_RETURN(const JobSpec job, ResolveJob(std::move(config), std::nullopt, purpose));
  std::optional<Recovery> recovery;
  if (const proto::FailureConfig& failure = job.config.failure(); command[0] == "worker")
    recovery = {failure.max_restarts(), ConfigDuration(failure.heartbeat_timeout())};
  command.insert(command.end(), {"--", config_file});
  command.insert(command.end(), overrides.begin(), overrides.end());
  return Supervise(command, job.mesh.world_size(), recovery);
}

}  // namespace sluice
