// Writes a safetensors file of tensors that are computed from a pipeline's parameters.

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

// Describes a safetensors file, or a new folder with one in it. The file or folder is written atomically.
struct Export {
  struct Tensor {
    TensorInfo info;
    // The names of the parameters from which the tensor is made.
    std::vector<std::string> sources;
    // Computes the tensor from its sources. If unset, the tensor is its only source.
    std::function<at::Tensor(const std::vector<at::Tensor>& sources)> make;
  };

  using Fetch = std::function<absl::StatusOr<at::Tensor>(const std::string& name)>;

  // Writes from this process alone, getting each source parameter from `fetch`.
  absl::Status Write(const Fetch& fetch) const;
  // Collective. Rank 0 writes. If it cannot, all ranks get the error, and the job goes on.
  absl::Status Write(Pipeline& pipeline) const;

  std::filesystem::path destination;
  std::vector<Tensor> tensors;
  // Set only for a folder: the name of the safetensors file in it, and the folder's other files.
  std::string file_name;
  Files files;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXPORT_H_
