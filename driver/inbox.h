// Hands a driver's calls from gRPC's threads to the one thread that runs the pipeline.

#ifndef SLUICE_DRIVER_INBOX_H_
#define SLUICE_DRIVER_INBOX_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "sluice/driver/wire.h"
#include "sluice/engine/batch.h"
#include "sluice/proto/driver.pb.h"

namespace sluice {

// One call of driver.proto's service.
struct Order {
  enum class Kind : uint8_t {
    kConnect,
    kInitOptimizer,
    kSetLearningRate,
    kForwardBackward,
    kForward,
    kStep,
    kZeroGradients,
    kFetchParameter,
    kFetchGradient,
    kFinish,
    kSave,
    kLoad,
    // From rank 0 itself, with the reason as its request.
    kStop,
  };

  Kind kind = Kind::kConnect;
  // The serialised request, or for a batch its description.
  std::string request;
  v1::Call call;
  // A batch's entries, not yet cut, and a hash of their bytes.
  Batch samples;
  size_t hash = 0;
};

struct Answer {
  // The serialised reply, or its first piece without data.
  std::string reply;
  ValueWriter values;
};

using SharedAnswer = absl::StatusOr<std::shared_ptr<const Answer>>;

// Thread-safe.
class Inbox {
 public:
  // Waits for the answer, or for Close().
  SharedAnswer Ask(Order order);

  // Waits for the next order, which Reply() must answer before another is taken. Fails once closed.
  // None if `timeout` passes first.
  absl::StatusOr<std::optional<Order>> Take(absl::Duration timeout);
  void Reply(SharedAnswer answer);

  // Ends every wait, now and later, with the first `reason`.
  void Close(const absl::Status& reason);

 private:
  struct Entry {
    Order order;
    std::optional<SharedAnswer> answer;
  };

  absl::Mutex mutex_;
  std::deque<std::shared_ptr<Entry>> queue_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice

#endif  // SLUICE_DRIVER_INBOX_H_
