// The double of NCCL's own collectives.

#ifndef SLUICE_TESTS_FAKE_GPU_NETWORK_COLLECTIVES_H_
#define SLUICE_TESTS_FAKE_GPU_NETWORK_COLLECTIVES_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "nccl.h"
#include "sluice/tests/fake_gpu/network/wire.h"

namespace sluice::fake_gpu {

struct CollectiveCall {
  enum class Kind : uint8_t { kBroadcast, kAllReduce, kAllGather, kReduceScatter };

  std::string Name() const;
  size_t input_bytes(int ranks) const;
  size_t output_bytes(int ranks) const;

  Kind kind;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int root = 0;
};

// Blocks until all ranks have come and it is done, or the wire's abort. A call that differs from another rank's is a
// violation. As in a ring, each part of a sum starts on another rank, so its bits are not those of rank order.
ncclResult_t RunCollective(const CollectiveCall& call, Wire& wire, int rank, int ranks);

}  // namespace sluice::fake_gpu

#endif  // SLUICE_TESTS_FAKE_GPU_NETWORK_COLLECTIVES_H_
