// Maps a Collective to NCCL's own call, such as ncclAllReduce().

#ifndef SLUICE_COMM_NCCL_NATIVE_H_
#define SLUICE_COMM_NCCL_NATIVE_H_

#include <functional>

#include "nccl.h"
#include "sluice/comm/collectives/collective.h"

namespace sluice {

using NcclCall = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;

// Returns the NCCL call for `operation`, or null if there is none: for lists and uneven shards, for dtypes that NCCL
// cannot reduce, and for operations that are only sends and receives anyway. Ranks that agree on the operation always
// make the same choice.
NcclCall NativeCall(const Collective& operation, int ranks);

}  // namespace sluice

#endif  // SLUICE_COMM_NCCL_NATIVE_H_
