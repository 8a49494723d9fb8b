#include "sluice/tests/fake_gpu/network/collectives.h"

#include <array>
#include <cstring>
#include <vector>

#include "ATen/core/Tensor.h"
#include "ATen/ops/empty.h"
#include "absl/strings/str_cat.h"
#include "sluice/tests/fake_gpu/control.h"

namespace sluice::fake_gpu {
namespace {

using Kind = CollectiveCall::Kind;

// By ncclDataType_t.
constexpr std::array kDtypes = {at::kChar,   at::kByte, at::kInt,   at::kUInt32, at::kLong,
                                at::kUInt64, at::kHalf, at::kFloat, at::kDouble, at::kBFloat16};

// Fills in the other ranks' rows of `rows`.
ncclResult_t Share(const at::Tensor& rows, Wire& wire, int rank) {
  for (int sender = 0; sender < rows.size(0); ++sender) {
    for (int receiver = 0; receiver < rows.size(0); ++receiver) {
      if ((sender == rank) == (receiver == rank)) continue;
      const ncclResult_t result = wire.Run(
          {sender == rank, rows[sender].data_ptr(), rows[sender].nbytes(), ncclUint8, sender + receiver - rank});
      if (result != ncclSuccess) return result;
    }
  }
  return ncclSuccess;
}

at::Tensor RingReduce(const at::Tensor& rows, ncclRedOp_t reduction) {
  const int64_t ranks = rows.size(0);
  at::Tensor result = rows[0].clone();
  for (int64_t first = 0; first < ranks; ++first) {
    const at::Tensor terms = rows.tensor_split(ranks, 1)[first];
    at::Tensor total = terms[(first + 1) % ranks];
    for (int64_t step = 2; step <= ranks; ++step) {
      const at::Tensor term = terms[(first + step) % ranks];
      total = reduction == ncclMin ? total.minimum(term) : reduction == ncclMax ? total.maximum(term) : total.add(term);
    }
    result.tensor_split(ranks)[first].copy_(reduction == ncclAvg ? total.div(ranks) : total);
  }
  return result;
}

}  // namespace

std::string CollectiveCall::Name() const {
  return std::array{"ncclBroadcast", "ncclAllReduce", "ncclAllGather", "ncclReduceScatter"}[static_cast<int>(kind)];
}

size_t CollectiveCall::input_bytes(int ranks) const {
  return count * c10::elementSize(kDtypes.at(type)) * (kind == Kind::kReduceScatter ? ranks : 1);
}

size_t CollectiveCall::output_bytes(int ranks) const {
  return count * c10::elementSize(kDtypes.at(type)) * (kind == Kind::kAllGather ? ranks : 1);
}

ncclResult_t RunCollective(const CollectiveCall& call, Wire& wire, int rank, int ranks) {
  const std::string own = absl::StrCat(call.Name(), " of ", call.count, " elements of type ", call.type, ", reduction ",
                                       call.reduction, ", root ", call.root);
  const at::Tensor texts = at::empty({ranks, 128}, at::kByte).zero_();
  own.copy(static_cast<char*>(texts[rank].data_ptr()), own.size());
  if (const ncclResult_t result = Share(texts, wire, rank); result != ncclSuccess) return result;
  for (const at::Tensor& text : texts.unbind()) {
    const std::string theirs = static_cast<const char*>(text.data_ptr());
    if (theirs == own) continue;
    Violation(absl::StrCat(own, " met ", theirs));
    return ncclInvalidUsage;
  }

  const at::Tensor bytes = at::empty({ranks, static_cast<int64_t>(call.input_bytes(ranks))}, at::kByte);
  std::memcpy(bytes[rank].data_ptr(), call.input, call.input_bytes(ranks));
  if (const ncclResult_t result = Share(bytes, wire, rank); result != ncclSuccess) return result;
  at::Tensor result = call.kind == Kind::kBroadcast ? bytes[call.root] : bytes;
  if (call.kind == Kind::kAllReduce || call.kind == Kind::kReduceScatter)
    result = RingReduce(bytes.view(kDtypes.at(call.type)), call.reduction);
  if (call.kind == Kind::kReduceScatter) result = result.tensor_split(ranks)[rank];
  std::memcpy(call.output, result.data_ptr(), call.output_bytes(ranks));
  return ncclSuccess;
}

}  // namespace sluice::fake_gpu
