#ifndef SLUICE_BASE_TRACE_H_
#define SLUICE_BASE_TRACE_H_

#include <string>

namespace sluice {

// Names a stretch of this thread's time for a profiler: an NVTX range in the CUDA build, and otherwise nothing.
class TraceRange {
 public:
  explicit TraceRange(const std::string& name);
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();
};

}  // namespace sluice

#endif  // SLUICE_BASE_TRACE_H_
