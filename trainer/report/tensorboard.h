// A run's figures, for TensorBoard.

#ifndef SLUICE_TRAINER_REPORT_TENSORBOARD_H_
#define SLUICE_TRAINER_REPORT_TENSORBOARD_H_

#include <cstdint>
#include <filesystem>

#include "absl/status/statusor.h"
#include "sluice/base/file.h"
#include "sluice/trainer/report/metrics.h"

namespace sluice {

class TensorBoardFile {
 public:
  // A new one in `folder`, which replaces what earlier ones say of steps after `done`.
  static absl::StatusOr<TensorBoardFile> Create(const std::filesystem::path& folder, int64_t done);

  absl::Status Add(const StepMetrics& metrics);

 private:
  OutputFile file_;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_TENSORBOARD_H_
