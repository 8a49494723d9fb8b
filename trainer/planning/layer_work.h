// What each layer of a built-in model computes, moves and keeps for one microbatch, from shapes alone. It mirrors the
// operations in nn/ops, and tests compare its memory with that of real runs.

#ifndef SLUICE_TRAINER_PLANNING_LAYER_WORK_H_
#define SLUICE_TRAINER_PLANNING_LAYER_WORK_H_

#include <cstdint>
#include <deque>
#include <vector>

#include "sluice/engine/precision.h"
#include "sluice/models/language_model.h"

namespace sluice {

struct PassWork {
  double flops = 0;
  // The bytes that kernels move outside matmuls, and that tensor parallelism all-reduces.
  double moved = 0;
  double reduced = 0;
  double launches = 0;
  // The bytes that expert parallelism sends to other ranks.
  double exchanged = 0;
};

struct LayerWork {
  PassWork forward;
  PassWork input_grad;
  PassWork weight_grad;
  // In bytes, as in LayerProfile. `held` includes the layer's output, and not its input.
  double held = 0;
  double held_for_weights = 0;
  double scratch = 0;
  double output_bytes = 0;
  double offloadable = 0;
  double deferred_scratch = 0;
};

struct WorkSetting {
  const ModelShape& model;
  const ModelFlops& flops;
  // The model's DeclaredParameters().
  const std::deque<Parameter>& parameters;
  bool lora_dropout;
  Precision precision;
  int tensor;
  bool on_cpu;
  // The expert-parallel degree.
  int expert = 1;
  // See HasGroupedMatmul().
  bool has_grouped_matmul = false;
};

// Returns the work of each layer on the tensor-parallel and expert-parallel rank that has the most.
std::vector<LayerWork> WorkOfLayers(const WorkSetting& setting, const MicrobatchShape& microbatch);

// Returns the elements of a parameter on that rank.
double LocalElements(const ParameterSpec& spec, int tensor);

}  // namespace sluice

#endif  // SLUICE_TRAINER_PLANNING_LAYER_WORK_H_
