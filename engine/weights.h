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

// The name of the weights file within a model's folder.
inline constexpr char kWeightsFile[] = "model.safetensors";

struct LoadReport {
  // The tensors that are in the model but not in the file, and so were left as they were.
  std::vector<std::string> missing;
  // The tensors that are in the file but not in the model.
  std::vector<std::string> unused;
};

// Collective. Each rank reads only what it holds, and converts the dtype. A file that any rank cannot read, or that has
// a wrong shape, or lacks a parameter without `allow_missing`, is refused on all ranks, and nothing changes. A buffer
// may always be missing.
absl::StatusOr<LoadReport> LoadWeights(Pipeline& pipeline, const std::filesystem::path& file,
                                       bool allow_missing = false);

// Collective. Rank 0 writes the file atomically. If it cannot, all ranks get the error, and the job goes on.
absl::Status ExportWeights(Pipeline& pipeline, const std::filesystem::path& file);

// Returns a loader for PipelineOptions::load, after checking the file as LoadWeights() does without `allow_missing`.
// This call reads only the file's header.
absl::StatusOr<ParameterLoader> OpenWeights(const std::filesystem::path& file, const Model& model, LoadReport& report);

}  // namespace sluice

#endif  // SLUICE_ENGINE_WEIGHTS_H_
