// Writes metrics.jsonl, which has a line of JSON for each step. A number that is not finite is written as null.

#ifndef SLUICE_TRAINER_REPORT_METRICS_FILE_H_
#define SLUICE_TRAINER_REPORT_METRICS_FILE_H_

#include <filesystem>

#include "sluice/trainer/report/reporter.h"

namespace sluice {

std::unique_ptr<Reporter> MetricsFileReporter(std::filesystem::path path);
// Like MetricsFileReporter(), with a line for each of StepMetrics::samples.
std::unique_ptr<Reporter> SamplesFileReporter(std::filesystem::path path);

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_METRICS_FILE_H_
