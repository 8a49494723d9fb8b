#include "sluice/runtime/nvtx_range.h"

#ifdef SLUICE_WITH_CUDA
#include "nvtx3/nvToolsExt.h"
#endif

namespace sluice {

#ifdef SLUICE_WITH_CUDA
NvtxRange::NvtxRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
NvtxRange::~NvtxRange() { nvtxRangePop(); }
#else
NvtxRange::NvtxRange(const std::string&) {}
NvtxRange::~NvtxRange() = default;
#endif

}  // namespace sluice
