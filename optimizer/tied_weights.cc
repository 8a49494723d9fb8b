#include "sluice/optimizer/tied_weights.h"

#include <algorithm>

#include "sluice/base/status.h"
#include "sluice/comm/value_codec.h"
#include "sluice/nn/parameter.h"

namespace sluice {

absl::StatusOr<std::vector<at::Tensor>> CollectGradientParts(
    Communicator& communicator, const ParameterInfo& info, const std::vector<int>& receivers,
    const std::function<at::Tensor(const Parameter&)>& gradient_of) {
  // All ranks walk the transfers in one order, so this ends even if every call blocks.
  std::vector<PendingValue> pending;
  for (const ParameterInfo::Use& use : info.uses) {
    const std::string label = absl::StrCat("gradient of ", info.name, " in layer ", use.layer);
    for (const int receiver : receivers) {
      if (receiver != communicator.rank()) {
        if (use.local != nullptr)
          SLUICE_RETURN_IF_ERROR(SendValue(communicator, receiver, label, gradient_of(*use.local)));
      } else if (use.local != nullptr) {
        pending.emplace_back([&] { return Value(gradient_of(*use.local)); });
      } else {
        SLUICE_ASSIGN_OR_RETURN(pending.emplace_back(), PostReceiveValue(communicator, use.rank, label));
      }
    }
  }
  std::vector<at::Tensor> parts;
  for (const PendingValue& wait : pending) {
    SLUICE_ASSIGN_OR_RETURN(const Value part, wait());
    parts.push_back(part.toTensor());
  }
  return parts;
}

absl::Status SumTiedGradients(Communicator& communicator, const ParameterTable& table,
                              const std::vector<Bucket>& buckets) {
  const auto stepped = [&](const Parameter& use) {
    const Bucket& bucket = *std::ranges::find(buckets, &use, [](const Bucket& each) { return each.members[0].use; });
    return Within(bucket.gradients, bucket.stepped);
  };
  for (const ParameterInfo& info : table.entries()) {
    const Parameter* first = info.FirstLocal();
    if (!info.trainable || info.uses.size() == 1 || first == nullptr) continue;
    SLUICE_ASSIGN_OR_RETURN(const std::vector<at::Tensor> parts,
                            CollectGradientParts(communicator, info, info.Holders(), stepped));
    SLUICE_RETURN_IF_ERROR(communicator.Flush());
    // The running sum moves into the first local part on reaching it, which is exact, since addition commutes.
    at::Tensor sum = parts[0];
    for (size_t i = 1; i < parts.size(); ++i) {
      sum = info.uses[i].local == first ? parts[i].add_(sum) : sum.add_(parts[i]);
    }
  }
  return absl::OkStatus();
}

absl::Status BroadcastTiedWeights(Communicator& communicator, const ParameterTable& table, bool trained_only) {
  for (const ParameterInfo& info : table.entries()) {
    const Parameter* first = info.FirstLocal();
    if (first == nullptr || (trained_only && !info.trainable)) continue;
    for (const at::Tensor& half : {first->value, first->remainder}) {
      if (!half.defined()) continue;
      if (info.owner() != communicator.rank()) {
        SLUICE_ASSIGN_OR_RETURN(const Value value, ReceiveValue(communicator, info.owner(), info.name));
        half.copy_(value.toTensor());
        continue;
      }
      for (const int holder : info.Holders()) {
        if (holder != info.owner()) SLUICE_RETURN_IF_ERROR(SendValue(communicator, holder, info.name, half));
      }
    }
  }
  return communicator.Flush();
}

}  // namespace sluice
