#include "sluice/trainer/report/metrics_file.h"

#include <utility>

#include "sluice/base/file.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

// Returns the length of the whole lines at the start of `lines` that describe the steps up to `step`.
size_t LengthUpToStep(std::string_view lines, int64_t step) {
  // Searches from the end, where the lines to drop are. The last line may be incomplete.
  for (lines = lines.substr(0, lines.rfind('\n') + 1); !lines.empty();) {
    const size_t start = lines.substr(0, lines.size() - 1).rfind('\n') + 1;
    absl::StatusOr<Json> line = ParseJsonObject(lines.substr(start));
    if (line.ok() && (*line)["step"].is_number() && (*line)["step"] <= step) break;
    lines = lines.substr(0, start);
  }
  return lines.size();
}

std::string MetricsLine(const StepMetrics& metrics) {
  const StepResult& result = metrics.result;
  OrderedJson line = {{"step", result.step},
                      {"loss", result.loss},
                      {"grad_norm", result.grad_norm},
                      {"lr", result.lr},
                      {"step_ms", metrics.step_ms},
                      {"tokens_per_s", metrics.TokensPerSecond()},
                      {"idle_fraction", metrics.idle_fraction},
                      {"peak_outstanding", metrics.peak_outstanding},
                      {"peak_memory_bytes", metrics.peak_memory_bytes}};
  if (metrics.targets) line["tokens"] = *metrics.targets;
  if (metrics.mfu) line["mfu"] = *metrics.mfu;
  if (!result.metrics.empty()) line["metrics"] = result.metrics;
  for (const auto& [name, value] : metrics.held_out) line["eval_" + name] = value;
  if (result.loss_scale != 1) line["loss_scale"] = result.loss_scale;
  if (result.skipped) line["skipped"] = true;
  if (metrics.epoch) line["epoch"] = *metrics.epoch;
  return ToText(line) + "\n";
}

std::string SampleLines(const StepMetrics& metrics) {
  std::string lines;
  for (const TextSample& sample : metrics.samples)
    lines += ToText(OrderedJson{
                 {"step", metrics.result.step}, {"prompt", sample.prompt}, {"completion", sample.completion}}) +
             "\n";
  return lines;
}

// A file of JSON lines, each of which has its step.
class LinesFile final : public Reporter {
 public:
  using Format = std::string (*)(const StepMetrics&);

  LinesFile(std::filesystem::path path, Format format) : path_(std::move(path)), format_(format) {}

  absl::Status StartAfter(int64_t step) override {
    // The lines go to a new file, since an earlier rank 0 that wakes from a freeze may still append to the old one. The
    // temporary name is the same for all generations, so that a later one takes it away from such a rank.
    const std::filesystem::path partial = path_.string() + ".partial";
    SLUICE_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(partial));
    if (IsListed(path_)) {
      SLUICE_ASSIGN_OR_RETURN(const MappedFile earlier, MappedFile::Open(path_));
      SLUICE_RETURN_IF_ERROR(file.Append(earlier.bytes().substr(0, LengthUpToStep(earlier.bytes(), step))));
      SLUICE_RETURN_IF_ERROR(file.Sync());
    }
    SLUICE_RETURN_IF_ERROR(file.MoveTo(path_));
    file_ = file;
    return absl::OkStatus();
  }

  absl::Status Report(const StepMetrics& metrics) override { return file_.Append(format_(metrics)); }

  absl::Status Sync() override { return file_.Sync(); }

 private:
  const std::filesystem::path path_;
  const Format format_;
  OutputFile file_;
};

}  // namespace

std::unique_ptr<Reporter> MetricsFileReporter(std::filesystem::path path) {
  return std::make_unique<LinesFile>(std::move(path), MetricsLine);
}

std::unique_ptr<Reporter> SamplesFileReporter(std::filesystem::path path) {
  return std::make_unique<LinesFile>(std::move(path), SampleLines);
}

}  // namespace sluice
