// Writes tensors that are made from a pipeline's parameters.

#ifndef SLUICE_ENGINE_EXPORT_H_
#define SLUICE_ENGINE_EXPORT_H_

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

// A safetensors file, or a new folder with one in it. It appears whole or not at all.
struct Export {
  struct Tensor {
    TensorInfo info;
    // The names of parameters.
    std::vector<std::string> sources;
    // Unset: it is its one source.
    std::function<at::Tensor(const std::vector<at::Tensor>& sources)> make;
  };

  using Fetch = std::function<absl::StatusOr<at::Tensor>(const std::string& name)>;

  absl::Status Write(const Fetch& fetch) const;
  // Collective. Rank 0 writes. If it cannot, all ranks are told, and the job goes on.
  absl::Status Write(Pipeline& pipeline) const;

  std::filesystem::path destination;
  std::vector<Tensor> tensors;
  // For a folder: the name of the tensors' file, and the others.
  std::string file_name;
  Files files;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXPORT_H_
