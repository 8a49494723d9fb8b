// A model's weights as one safetensors file, under the global names: for modules, those of named_parameters() and
// named_buffers(). A tied weight is there once, under its shared name.

#ifndef SLUICE_ENGINE_WEIGHTS_H_
#define SLUICE_ENGINE_WEIGHTS_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

// Within a folder.
inline constexpr char kWeightsFile[] = "model.safetensors";

struct LoadReport {
  // In the model but not in the file, so left as they were.
  std::vector<std::string> missing;
  // In the file but not in the model.
  std::vector<std::string> unused;
};

// Collective. Each rank reads only what it holds, and converts the dtype. A file that any rank cannot read, or that has
// a wrong shape, or lacks a parameter without `allow_missing`, is refused on all ranks, and nothing changes. A buffer
// may always be missing.
absl::StatusOr<LoadReport> LoadWeights(Pipeline& pipeline, const std::filesystem::path& file,
                                       bool allow_missing = false);

// Collective. Rank 0 writes the file, which appears whole or not at all. If it cannot, all ranks are told, and the job
// goes on.
absl::Status ExportWeights(Pipeline& pipeline, const std::filesystem::path& file);

// For PipelineOptions::load, with the same checks. It reads only the header.
absl::StatusOr<ParameterLoader> OpenWeights(const std::filesystem::path& file, const Model& model, LoadReport& report);

}  // namespace sluice

#endif  // SLUICE_ENGINE_WEIGHTS_H_
