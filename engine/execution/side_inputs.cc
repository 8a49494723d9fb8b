#include "sluice/engine/execution/side_inputs.h"

#include <vector>

#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"

namespace sluice {

absl::StatusOr<Batch> SideInputSharing::Share(Communicator& pipeline, int root, bool has_targets, Batch batch) const {
  constexpr char kLabel[] = "the batch's side inputs";
  const auto on_host = [](const Value& value) {
    return MapTensors(value, [](const at::Tensor& tensor) { return tensor.detach().cpu().contiguous(); });
  };
  // Each entry is a tuple of a microbatch's index, a name, a value and whether the microbatch came with it.
  std::vector<Value> entries;
  for (int64_t index = 0; index < std::ssize(batch); ++index) {
    for (const auto& [name, value] : std::exchange(batch[index].side_inputs, {})) {
      if (pipeline.rank() != root) break;
      if (!names.contains(name))
        return BadInput("a microbatch has the side input ", name, ", which the model does not take");
      entries.emplace_back(c10::ivalue::Tuple::create(index, name, on_host(value), true));
    }
    if (!from_target || !has_targets || batch[index].target.isNone()) continue;
    for (const auto& [name, value] : from_target(on_host(batch[index].target)))
      entries.emplace_back(c10::ivalue::Tuple::create(index, name, on_host(value), false));
  }
  const Value own = c10::ivalue::Tuple::create(std::move(entries));
  std::vector<Value> lists;
  if (from_target) {
    SLUICE_ASSIGN_OR_RETURN(lists, AllGatherValues(pipeline, kLabel, own));
  } else if (!names.empty()) {
    SLUICE_ASSIGN_OR_RETURN(lists.emplace_back(), BroadcastValue(pipeline, kLabel, own, root));
  }
  for (const Value& list : lists) {
    for (const Value& entry : list.toTupleRef().elements()) {
      const auto& fields = entry.toTupleRef().elements();
      SideInputs& inputs = batch.at(fields[0].toInt()).side_inputs;
      if (fields[3].toBool() || !inputs.contains(fields[1].toStringRef())) inputs[fields[1].toStringRef()] = fields[2];
    }
  }
  return batch;
}

}  // namespace sluice
