// Attention of one new token to a paged key-value cache, in fp32 whatever the dtype in memory.

#ifndef SLUICE_NN_KERNELS_CPU_PAGED_ATTENTION_H_
#define SLUICE_NN_KERNELS_CPU_PAGED_ATTENTION_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

// Writes the results of one sequence's query heads that share the key and value head `kv_head`.
void AttendToPages(const PagedAttention& args, int64_t sequence, int64_t kv_head);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_PAGED_ATTENTION_H_
