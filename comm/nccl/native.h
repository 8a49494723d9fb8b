// Maps collectives to NCCL's own.

#ifndef SLUICE_COMM_NCCL_NATIVE_H_
#define SLUICE_COMM_NCCL_NATIVE_H_

#include <functional>

#include "nccl.h"
#include "sluice/comm/collectives/collective.h"

namespace sluice {

using NcclCall = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;

// Null where NCCL has none: for lists and uneven parts, for dtypes that it cannot reduce, and for what is only sends
// and receives anyway. The choice depends on nothing that may differ between ranks that agree on the operation.
NcclCall NativeCall(const Collective& operation, int ranks);

}  // namespace sluice

#endif  // SLUICE_COMM_NCCL_NATIVE_H_
