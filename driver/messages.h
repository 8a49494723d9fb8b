// Converts the engine's options and results to and from the messages of driver.proto.

#ifndef SLUICE_DRIVER_MESSAGES_H_
#define SLUICE_DRIVER_MESSAGES_H_

#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/generate_options.h"
#include "sluice/engine/losses.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/step_result.h"
#include "sluice/proto/driver.pb.h"

namespace sluice {

// The message does not carry `options.shard` or `options.torch`.
v1::InitOptimizerRequest ToMessage(const OptimizerOptions& options);
absl::StatusOr<OptimizerOptions> FromMessage(const v1::InitOptimizerRequest& message);

v1::Losses ToMessage(const Losses& losses);
Losses FromMessage(const v1::Losses& message);

// The message does not carry `options.on_token`.
v1::GenerateRequest ToMessage(std::span<const Prompt> prompts, const GenerateOptions& options);
std::pair<std::vector<Prompt>, GenerateOptions> FromMessage(const v1::GenerateRequest& message);

v1::Completion ToMessage(const Completion& completion);
Completion FromMessage(const v1::Completion& message);

v1::StepReply ToMessage(const StepResult& result);
StepResult FromMessage(const v1::StepReply& message);

}  // namespace sluice

#endif  // SLUICE_DRIVER_MESSAGES_H_
