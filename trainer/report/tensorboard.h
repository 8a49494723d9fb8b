// Writes each step's figures as TensorBoard events.

#ifndef SLUICE_TRAINER_REPORT_TENSORBOARD_H_
#define SLUICE_TRAINER_REPORT_TENSORBOARD_H_

#include <filesystem>
#include <utility>

#include "sluice/base/file.h"
#include "sluice/trainer/report/reporter.h"

namespace sluice {

class TensorBoardReporter final : public Reporter {
 public:
  explicit TensorBoardReporter(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // Starts a new event file, which overrides what earlier files say about later steps.
  absl::Status StartAfter(int64_t step) override;
  absl::Status Report(const StepMetrics& metrics) override;

 private:
  const std::filesystem::path folder_;
  OutputFile file_;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_TENSORBOARD_H_
