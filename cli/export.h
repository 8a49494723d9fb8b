// `sluice export`: turns a checkpoint or an adapter into a model folder.

#ifndef SLUICE_CLI_EXPORT_H_
#define SLUICE_CLI_EXPORT_H_

#include <string>

#include "absl/status/status.h"

namespace sluice {

struct ExportFlags {
  // A checkpoint's folder. It may also be a job's output folder, that folder's checkpoints/ or the job's config file,
  // which all mean the job's newest undamaged checkpoint. Or it is the folder of a PEFT adapter, which is merged by
  // default.
  std::string source;
  std::string destination;
  // A value of model.export_dtype. If empty, the job's setting applies.
  std::string dtype;
  // A value of lora.export. If empty, the job's setting applies.
  std::string lora;
  // An adapter's base model. If empty, it is the one that the adapter names.
  std::string base;
};

absl::Status ExportCheckpoint(const ExportFlags& flags);

}  // namespace sluice

#endif  // SLUICE_CLI_EXPORT_H_
