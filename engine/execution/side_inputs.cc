#include "sluice/engine/execution/side_inputs.h"

#include <vector>

#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"

namespace sluice {

absl::StatusOr<Batch> ShareSideInputs(Communicator& pipeline, int root, const std::set<std::string>& names,
                                      Batch batch) {
  // Each entry is a tuple of a microbatch's index, a name and a value.
  std::vector<Value> entries;
  for (int64_t index = 0; index < std::ssize(batch); ++index) {
    for (const auto& [name, value] : std::exchange(batch[index].side_inputs, {})) {
      if (pipeline.rank() != root) break;
      if (!names.contains(name))
        return BadInput("a microbatch has the side input ", name, ", which the model does not take");
      const Value on_host =
          MapTensors(value, [](const at::Tensor& tensor) { return tensor.detach().cpu().contiguous(); });
      entries.emplace_back(c10::ivalue::Tuple::create(index, name, on_host));
    }
  }
  if (names.empty()) return batch;
  SLUICE_ASSIGN_OR_RETURN(const Value all, BroadcastValue(pipeline, "the batch's side inputs",
                                                          c10::ivalue::Tuple::create(std::move(entries)), root));
  for (const Value& entry : all.toTupleRef().elements()) {
    const auto& fields = entry.toTupleRef().elements();
    batch.at(fields[0].toInt()).side_inputs[fields[1].toStringRef()] = fields[2];
  }
  return batch;
}

}  // namespace sluice
