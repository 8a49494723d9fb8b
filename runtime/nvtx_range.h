#ifndef SLUICE_RUNTIME_NVTX_RANGE_H_
#define SLUICE_RUNTIME_NVTX_RANGE_H_

#include <string>

namespace sluice {

// Names a stretch of this thread's time for a profiler: an NVTX range in the CUDA build, and otherwise nothing.
class NvtxRange {
 public:
  explicit NvtxRange(const std::string& name);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_NVTX_RANGE_H_
