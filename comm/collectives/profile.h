// Where one rank's time in collectives goes.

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

// Thread-safe. An operation's time includes waiting for the other ranks to reach it.
class CommProfile {
 public:
  struct Row {
    std::string operation;
    // As DescribeTensors() gives it.
    std::string input;
    int ranks = 0;
    int64_t calls = 0;
    absl::Duration time;
    // For one call: the larger of its inputs and its outputs.
    int64_t bytes = 0;
  };

  absl::Status Measure(const Collective& operation, int ranks, at::Device device,
                       absl::FunctionRef<absl::Status()> run);

  // By operation and size. On a GPU, the time is that of the calls that the device has finished.
  std::vector<Row> Rows();

 private:
  struct Entry {
    Row row;
    // One for each call in progress on the device.
    std::vector<BusyTimer> timers;
  };

  static void Collect(Entry& entry);

  absl::Mutex mutex_;
  std::map<std::tuple<std::string, int64_t, std::string, int>, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

// A table of the rows, with their bandwidth, which is bytes over time.
std::string FormatProfile(const std::vector<CommProfile::Row>& rows);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_PROFILE_H_
