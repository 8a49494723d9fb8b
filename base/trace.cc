#include "sluice/base/trace.h"

#ifdef SLUICE_WITH_CUDA
#include "nvtx3/nvToolsExt.h"
#endif

namespace sluice {

#ifdef SLUICE_WITH_CUDA
TraceRange::TraceRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
TraceRange::~TraceRange() { nvtxRangePop(); }
#else
TraceRange::TraceRange(const std::string&) {}
TraceRange::~TraceRange() = default;
#endif

}  // namespace sluice
