// Distributes a driver's call (an Order) from rank 0 to all ranks. Each rank gets only the data that it needs.

#ifndef SLUICE_DRIVER_DISPATCH_H_
#define SLUICE_DRIVER_DISPATCH_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/driver/call_queue.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

// A driver's call, in the form in which one rank runs it.
struct Command {
  DriverCall::Kind kind = DriverCall::Kind::kConnect;
  std::string request;
  // The microbatches of this rank's data-parallel replica.
  Batch batch;
};

struct CutBatch {
  // The microbatches of all data-parallel replicas.
  Batch microbatches;
  // The number of microbatches that each entry of the order's batch was split into.
  std::vector<size_t> counts;
};

// Validates an order's batch, if it has one, and splits it into microbatches. No other rank is involved. Every error is
// kInvalidArgument.
absl::StatusOr<CutBatch> Cut(const DriverCall& order, const Pipeline& pipeline, const MicrobatchCheck& check);

// Rank 0 calls SendCommand(), and the other ranks call ReceiveCommand(). Both return the calling rank's command.
// ReceiveCommand() does not time out while rank 0 is in Session::Standby().
absl::StatusOr<Command> SendCommand(const Pipeline& pipeline, const DriverCall& order, const Batch& microbatches);
absl::StatusOr<Command> ReceiveCommand(const Pipeline& pipeline);

}  // namespace sluice

#endif  // SLUICE_DRIVER_DISPATCH_H_
