#include "sluice/trainer/pretrained.h"

#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/trainer/job_task.h"
#include "sluice/trainer/settings.h"

namespace sluice {

absl::StatusOr<Task> OpenTask(const std::vector<std::string>& settings) {
  SLUICE_ASSIGN_OR_RETURN(LoadedConfig config, LoadSettings(settings));
  for (const auto& [key, origin] : config.origins) {
    const std::string section = key.substr(0, key.find('.'));
    if ((section != "model" && section != "lora" && section != "data" && key != "train.seed" &&
         key != "train.router_loss") ||
        key == "data.shuffle" || key == "data.mix" || key == "data.padding")
      return config.Refuse(key, "is for Sluice's own training loop, and does not apply to OpenTask()");
  }
  SLUICE_RETURN_IF_ERROR(CheckDependentKeys(config));
  SLUICE_ASSIGN_OR_RETURN(const JobTask task, JobTask::Open(config, JobTask::Needs::kWeights));
  for (const std::string& warning : task.warnings) Warn(warning);
  return static_cast<const Task&>(task);
}

}  // namespace sluice
