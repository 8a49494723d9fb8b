// `sluice export`: turns a checkpoint into a model folder.

#ifndef SLUICE_CLI_EXPORT_H_
#define SLUICE_CLI_EXPORT_H_

#include <string>

#include "absl/status/status.h"

namespace sluice {

struct ExportFlags {
  // A checkpoint, or for the newest whole one of a job, its output folder, that folder's checkpoints/ or its config.
  std::string source;
  std::string destination;
  // As model.export_dtype. Empty: the job's.
  std::string dtype;
  // The same for lora.export.
  std::string lora;
};

absl::Status ExportCheckpoint(const ExportFlags& flags);

}  // namespace sluice

#endif  // SLUICE_CLI_EXPORT_H_
