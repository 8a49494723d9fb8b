// Every parameter and buffer of the model, wherever it lives in a pipeline. Ranks here are places in that pipeline.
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
    // Null unless `rank` is this one.
    Parameter* local = nullptr;
  };

  // Whether the ranks along an axis of the mesh all hold the same values of the parameter.
  bool IsReplicatedOver(Axis axis) const { return axis != Axis::kPipeline && (axis != Axis::kTensor || !partition); }
  int64_t numel() const;
  int64_t local_numel() const;
  // This rank's first use, or null.
  Parameter* FirstLocal() const;
  // The ranks that use it, ascending.
  std::vector<int> Holders() const;
  // The rank that speaks for the parameter, so that a tied one counts once.
  int owner() const { return uses.front().rank; }

  std::string name;
  std::vector<int64_t> shape;
  c10::ScalarType dtype = c10::kFloat;
  bool trainable = true;
  // In layer order. More than one makes it tied.
  std::vector<Use> uses;
  std::optional<Partition> partition;
  // Of the part that this pipeline holds.
  std::vector<int64_t> local_shape;
  bool buffer = false;
  // As in ParameterSpec.
  bool compact = false;
  std::string stack;
};

// Fills a whole parameter or buffer, of its shape and dtype, on any device. A compact, frozen one may have 16 bits.
using ParameterLoader = std::function<absl::Status(const ParameterInfo& info, const at::Tensor& destination)>;

class ParameterTable {
 public:
  // What a rank tells the others about its own uses, which are in layer order.
  static std::string Declare(const std::deque<Parameter>& local);
  // From every rank's declarations. `local`, those of `rank`, must outlive the table. Tied uses that differ in shape,
  // dtype, trainability or partition are bad input, and so is a partition that does not fit the tensor group.
  static absl::StatusOr<ParameterTable> Merge(const std::vector<std::string>& declarations, int rank,
                                              std::deque<Parameter>& local, int tensor_rank, int tensor_size);

  // In the global order: by first use, whatever the layout.
  const std::vector<ParameterInfo>& entries() const { return entries_; }
  // Fails with kNotFound.
  absl::StatusOr<const ParameterInfo*> Find(std::string_view name) const;

 private:
  std::vector<ParameterInfo> entries_;
  std::map<std::string, size_t, std::less<>> index_;
};

}  // namespace sluice

#endif  // SLUICE_NN_PARAMETER_TABLE_H_
