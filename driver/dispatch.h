// Brings an order from rank 0 to all ranks, each with only the data that it needs.

#ifndef SLUICE_DRIVER_DISPATCH_H_
#define SLUICE_DRIVER_DISPATCH_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/driver/inbox.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

// An order as one rank runs it.
struct Command {
  Order::Kind kind = Order::Kind::kConnect;
  std::string request;
  // This replica's.
  Batch batch;
};

struct CutBatch {
  // Of all replicas.
  Batch microbatches;
  // How many each of the order's entries became.
  std::vector<size_t> counts;
};

// Checks an order's batch, if it has one, and cuts it. It involves no other rank, and any failure is bad input.
absl::StatusOr<CutBatch> Cut(const Order& order, const Pipeline& pipeline, const MicrobatchCheck& check);

// The first is for rank 0, and the second for the others, which wait in it for as long as rank 0 is on standby.
absl::StatusOr<Command> SendCommand(const Pipeline& pipeline, const Order& order, const Batch& microbatches);
absl::StatusOr<Command> ReceiveCommand(const Pipeline& pipeline);

}  // namespace sluice

#endif  // SLUICE_DRIVER_DISPATCH_H_
