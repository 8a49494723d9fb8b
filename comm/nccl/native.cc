#include "sluice/comm/nccl/native.h"

#include <map>
#include <optional>

namespace sluice {
namespace {

using Kind = Collective::Kind;

struct Arithmetic {
  ncclDataType_t type;
  ncclRedOp_t operation;
};

std::optional<Arithmetic> ArithmeticOf(at::ScalarType dtype, Reduction reduction) {
  static const auto* const kTypes = new std::map<at::ScalarType, ncclDataType_t>{
      {at::kHalf, ncclFloat16},   {at::kBFloat16, ncclBfloat16}, {at::kFloat, ncclFloat32},
      {at::kDouble, ncclFloat64}, {at::kInt, ncclInt32},         {at::kLong, ncclInt64},
      {at::kChar, ncclInt8},      {at::kByte, ncclUint8},        {at::kBool, ncclUint8}};
  // NCCL's mean of integers can overflow in the sum.
  if (!kTypes->contains(dtype) || (reduction == Reduction::kMean && !at::isFloatingType(dtype))) return std::nullopt;
  if (reduction == Reduction::kMin) return Arithmetic{kTypes->at(dtype), ncclMin};
  if (reduction == Reduction::kMax || dtype == at::kBool) return Arithmetic{kTypes->at(dtype), ncclMax};
  return Arithmetic{kTypes->at(dtype), reduction == Reduction::kMean ? ncclAvg : ncclSum};
}

// Whether `tensors` is one tensor that splits evenly over the ranks. NCCL needs equal shards in one contiguous buffer.
bool IsEven(const std::vector<at::Tensor>& tensors, int ranks) {
  return tensors.size() == 1 && tensors[0].numel() > 0 && tensors[0].size(0) % ranks == 0;
}

}  // namespace

NcclCall NativeCall(const Collective& operation, int ranks) {
  if (operation.inputs.empty() || operation.outputs.empty()) return nullptr;
  const at::Tensor& input = operation.inputs[0];
  const at::Tensor& output = operation.outputs[0];
  const std::optional<Arithmetic> arithmetic = ArithmeticOf(input.scalar_type(), operation.reduction);
  if (operation.kind == Kind::kBroadcast && input.numel() > 0) {
    return [=, root = operation.peer](ncclComm_t communicator, cudaStream_t stream) {
      return ncclBroadcast(input.data_ptr(), output.data_ptr(), input.nbytes(), ncclUint8, root, communicator, stream);
    };
  }
  if (operation.kind == Kind::kAllReduce && arithmetic && input.numel() > 0) {
    return [=](ncclComm_t communicator, cudaStream_t stream) {
      return ncclAllReduce(input.data_ptr(), output.data_ptr(), input.numel(), arithmetic->type, arithmetic->operation,
                           communicator, stream);
    };
  }
  if (operation.kind == Kind::kReduceScatter && arithmetic && IsEven(operation.inputs, ranks)) {
    return [=](ncclComm_t communicator, cudaStream_t stream) {
      return ncclReduceScatter(input.data_ptr(), output.data_ptr(), output.numel(), arithmetic->type,
                               arithmetic->operation, communicator, stream);
    };
  }
  if (operation.kind == Kind::kAllGather && IsEven(operation.outputs, ranks)) {
    return [=](ncclComm_t communicator, cudaStream_t stream) {
      return ncclAllGather(input.data_ptr(), output.data_ptr(), input.nbytes(), ncclUint8, communicator, stream);
    };
  }
  return nullptr;
}

}  // namespace sluice
