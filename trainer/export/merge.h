// Lays out the tensors of a model with a LoRA adapter for export, alone or merged into the base model.

#ifndef SLUICE_TRAINER_EXPORT_MERGE_H_
#define SLUICE_TRAINER_EXPORT_MERGE_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sluice/engine/export.h"
#include "sluice/models/hf/folder.h"
#include "sluice/models/lora.h"

namespace sluice {

// `all` lists the parameters of the adapter, and any of the base model. The results have their sources' dtypes.
std::vector<Export::Tensor> AdapterTensors(const std::vector<TensorInfo>& all);

class Merge {
 public:
  // `dtype_of` gives the dtype in which a weight is exported.
  Merge(const Lora& lora, const HfFolder& base, const std::vector<TensorInfo>& all,
        const std::function<at::ScalarType(const std::string&)>& dtype_of);

  const std::vector<Export::Tensor>& tensors() const { return tensors_; }
  // Whether the base model's head shares the embedding's weight, but the merged model's cannot.
  bool unties() const { return unties_; }
  // Once the tensors have been made, returns a warning if rounding them has changed much of what the adapter adds.
  std::optional<std::string> Warning() const;

 private:
  // Sums of squares, over a sample of the rows.
  struct Rounding {
    double change = 0;
    double error = 0;
  };

  std::vector<Export::Tensor> tensors_;
  bool unties_ = false;
  std::shared_ptr<Rounding> rounding_ = std::make_shared<Rounding>();
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_EXPORT_MERGE_H_
