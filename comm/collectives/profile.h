// A profile of the time that one rank spends in collectives.

#ifndef SLUICE_COMM_COLLECTIVES_PROFILE_H_
#define SLUICE_COMM_COLLECTIVES_PROFILE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "sluice/comm/collectives/collective.h"
#include "sluice/runtime/busy_timer.h"

namespace sluice {

// Totals the calls and time of each collective, by operation and size. An operation's time includes waiting for the
// other ranks to reach it. Thread-safe.
class CommProfile {
 public:
  struct Row {
    std::string operation;
    // The input's dtype and shape, as DescribeTensors() formats them.
    std::string input;
    int ranks = 0;
    int64_t calls = 0;
    absl::Duration time;
    // The bytes of one call: the size of its inputs or of its outputs, whichever is larger.
    int64_t bytes = 0;
  };

  // Calls `run`, records its time under `operation`, and returns its status.
  absl::Status Measure(const Collective& operation, int ranks, at::Device device,
                       absl::FunctionRef<absl::Status()> run);

  // Returns the rows, sorted by operation and size. On a GPU, the time covers only the calls that the device has
  // finished.
  std::vector<Row> Rows();

 private:
  struct Entry {
    Row row;
    // One timer for each call that is still in progress on the device.
    std::vector<BusyTimer> timers;
  };

  static void Collect(Entry& entry);

  absl::Mutex mutex_;
  std::map<std::tuple<std::string, int64_t, std::string, int>, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

// Formats the rows as a table. Its bandwidth is bytes over time (algorithm bandwidth, not bus bandwidth).
std::string FormatProfile(const std::vector<CommProfile::Row>& rows);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_PROFILE_H_
