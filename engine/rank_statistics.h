// What Pipeline::FetchStatistics() reports about each rank.

#ifndef SLUICE_ENGINE_RANK_STATISTICS_H_
#define SLUICE_ENGINE_RANK_STATISTICS_H_

#include <cstdint>

#include "absl/time/time.h"

namespace sluice {

struct RankStatistics {
  // The time that the rank's device spent computing.
  absl::Duration busy;
  // The most microbatches that were in flight at any one of the rank's stages.
  int peak_outstanding = 0;
  // The peak memory use since the process started.
  int64_t peak_memory_bytes = 0;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_RANK_STATISTICS_H_
