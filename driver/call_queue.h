// Hands a driver's calls from gRPC's threads to the one thread that runs the pipeline.

#ifndef SLUICE_DRIVER_CALL_QUEUE_H_
#define SLUICE_DRIVER_CALL_QUEUE_H_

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
struct DriverCall {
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
    kGenerate,
    // Not an RPC: rank 0 creates this order itself, with the reason to stop in `request`.
    kStop,
  };

  Kind kind = Kind::kConnect;
  // The serialized request. For a call that carries a batch, the serialized v1::Batch that describes it.
  std::string request;
  v1::Call call;
  // The batch's entries, not yet split into microbatches, and a hash of their tensors' bytes.
  Batch samples;
  size_t hash = 0;
};

struct DriverReply {
  // The serialized reply. For a streamed reply, the first piece without its data, which comes from `values`.
  std::string reply;
  ValueWriter values;
  std::vector<v1::Completion> completions;
};

using SharedAnswer = absl::StatusOr<std::shared_ptr<const DriverReply>>;

// A thread-safe queue of calls that are waiting for their answers.
class CallQueue {
 public:
  // Queues `order` and waits for its answer. Returns kAborted if the inbox is closed first.
  SharedAnswer Ask(DriverCall order);

  // Waits for the next order, which Reply() must answer before another is taken. Returns nullopt if `timeout` passes
  // first, and kAborted once the inbox is closed.
  absl::StatusOr<std::optional<DriverCall>> Take(absl::Duration timeout);
  void Reply(SharedAnswer answer);

  // Makes every current and future wait fail with the first `reason` given, as kAborted unless it is kUnavailable.
  void Close(const absl::Status& reason);

 private:
  struct Entry {
    DriverCall order;
    std::optional<SharedAnswer> answer;
  };

  absl::Mutex mutex_;
  std::deque<std::shared_ptr<Entry>> queue_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice

#endif  // SLUICE_DRIVER_CALL_QUEUE_H_
