// NVTX ranges, for profilers such as Nsight Systems.

#ifndef SLUICE_RUNTIME_NVTX_RANGE_H_
#define SLUICE_RUNTIME_NVTX_RANGE_H_

#include <string>

namespace sluice {

// Marks its own lifetime as a named NVTX range on this thread. In a build without CUDA it does nothing.
class NvtxRange {
 public:
  explicit NvtxRange(const std::string& name);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_NVTX_RANGE_H_
