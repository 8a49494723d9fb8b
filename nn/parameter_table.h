// Describes every parameter and buffer of the model, whichever rank holds it. Ranks in this file are pipeline ranks,
// not global ranks.
#ifndef SLUICE_NN_PARAMETER_TABLE_H_
#define SLUICE_NN_PARAMETER_TABLE_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "c10/core/ScalarType.h"
#include "sluice/comm/sharding/mesh.h"
#include "sluice/comm/sharding/partition.h"

namespace sluice {

struct Parameter;

struct ParameterInfo {
  struct Use {
    int layer = 0;
    int rank = 0;
    // Null unless `rank` is this process's pipeline rank, and this replica holds the parameter's expert if it has one.
    Parameter* local = nullptr;
  };

  // Whether the ranks along one of the mesh's three named axes all hold the same values of the parameter.
  bool IsReplicatedOver(Axis axis) const {
    return axis != Axis::kPipeline && (axis != Axis::kTensor || !partition) && (axis != Axis::kData || !expert_rank);
  }
  int64_t numel() const;
  int64_t local_numel() const;
  // Returns this rank's first use of the parameter, or null.
  Parameter* FirstLocal() const;
  // Returns the ranks that use the parameter, in ascending order.
  std::vector<int> Holders() const;
  // The rank that is responsible for the parameter, so that a tied parameter counts once.
  int owner() const { return uses.front().rank; }

  std::string name;
  std::vector<int64_t> shape;
  c10::ScalarType dtype = c10::kFloat;
  bool trainable = true;
  // In layer order. A parameter with more than one use is tied.
  std::vector<Use> uses;
  std::optional<Partition> partition;
  // The shape of the tensor-parallel shard that this pipeline holds.
  std::vector<int64_t> local_shape;
  bool buffer = false;
  // See ParameterSpec::compact and ParameterSpec::stack.
  bool compact = false;
  std::string stack;
  // For an expert's parameter under expert parallelism, the rank of the expert group that holds it.
  std::optional<int> expert_rank;
};

// Fills `destination` with a whole parameter or buffer. `destination` may be on any device, and has the parameter's
// shape and dtype, except that it may be 16-bit for a compact, frozen parameter.
using ParameterLoader = std::function<absl::Status(const ParameterInfo& info, const at::Tensor& destination)>;

class ParameterTable {
 public:
  // Serialises a rank's own parameters, which are in layer order, for the other ranks' Merge().
  static std::string Declare(const std::deque<Parameter>& local);
  // Builds the table from every rank's result of Declare(). `local` holds the parameters of `rank`, and must outlive
  // the table. Tied uses that differ in shape, dtype, trainability or partition are bad input, and so is a partition
  // that does not fit the tensor-parallel group, or a layer with fewer experts than `expert_size`.
  static absl::StatusOr<ParameterTable> Merge(const std::vector<std::string>& declarations, int rank,
                                              std::deque<Parameter>& local, int tensor_rank, int tensor_size,
                                              int expert_rank = 0, int expert_size = 1);

  // The parameters in their global order, which is by first use, whatever the layout.
  const std::vector<ParameterInfo>& entries() const { return entries_; }
  // Returns kNotFound if the model has no parameter or buffer of that name.
  absl::StatusOr<const ParameterInfo*> Find(std::string_view name) const;

 private:
  std::vector<ParameterInfo> entries_;
  std::map<std::string, size_t, std::less<>> index_;
};

}  // namespace sluice

#endif  // SLUICE_NN_PARAMETER_TABLE_H_
