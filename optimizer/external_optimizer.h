// Steps parameters with an optimizer that lives outside the engine, such as one written in Python.

#ifndef SLUICE_OPTIMIZER_EXTERNAL_OPTIMIZER_H_
#define SLUICE_OPTIMIZER_EXTERNAL_OPTIMIZER_H_

#include <map>
#include <string>
#include <vector>

#include "sluice/comm/collectives/group.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {

// An optimizer that sees whole parameters, also under ZeRO. Its methods may throw.
class ExternalOptimizer {
 public:
  // One parameter's state by slot name. The tensors may have any shape and dtype, and be on any device.
  using State = std::map<std::string, at::Tensor>;

  virtual ~ExternalOptimizer() = default;

  // Takes the leaves that this rank updates, in the model's order. There may be none. A leaf that is an fp32 master
  // weight has its values only during Start() and Step().
  virtual void Start(const std::vector<std::string>& names, const std::vector<at::Tensor>& weights) = 0;
  // Updates the leaves in place from their grad().
  virtual void Step() = 0;
  // The name of a slot that the parameter's state always has, and that says which optimizer it belongs to.
  virtual std::string Signature(const std::string& name) const = 0;
  // The state of each leaf, in the order of Start().
  virtual std::vector<State> Save() const = 0;
  virtual void Restore(const std::vector<State>& states) = 0;
};

// Connects an ExternalOptimizer to a rank's buckets, which must not be sharded.
class ExternalStepper {
 public:
  // With `shard`, each parameter is updated by only one of the data-parallel `replicas`.
  ExternalStepper(const std::vector<Bucket>& buckets, ExternalOptimizer& optimizer, Group& replicas, bool shard);

  // Updates this rank's parameters from their gradients. ShareWeights() must follow.
  void Step();
  // Collective over the replicas. Gives all of them the parameters that each has updated.
  absl::Status ShareWeights() const;

  // The parameters that this rank updates, in the order of ExternalOptimizer::Start().
  const std::vector<const ParameterInfo*>& parameters() const { return own_; }
  // Whether this replica's optimizer state is the copy that a checkpoint holds.
  bool saves() const { return shard_ || replicas_.rank() == 0; }

 private:
  ExternalOptimizer& optimizer_;
  Group& replicas_;
  const bool shard_;
  std::vector<const ParameterInfo*> own_;
  std::vector<at::Tensor> leaves_;
  // With `shard`, the values and remainders that each replica updates.
  std::vector<std::vector<at::Tensor>> by_replica_;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_EXTERNAL_OPTIMIZER_H_
