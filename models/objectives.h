// The losses of preference tuning and reinforcement learning, for a model whose output is each target's
// log-probability.

#ifndef SLUICE_MODELS_OBJECTIVES_H_
#define SLUICE_MODELS_OBJECTIVES_H_

#include "sluice/nn/clipped_loss.h"
#include "sluice/nn/layer.h"

namespace sluice {

// Lets a built-in model take a ClippedTarget in any microbatch, by declaring that loss's metrics.
void AllowClippedLoss(Model& model);

// The side inputs of UsePreferenceLoss(). In both, each pair's chosen sequence comes just before its rejected one.
//
// An int64 tensor [sequences, 2]: where each sequence begins and ends among the microbatch's flattened tokens.
inline constexpr char kSequenceSpans[] = "sequence_spans";
// Doubles [sequences]: the log-probability of each sequence's targets under the reference model. Without this input,
// the reference is the model as it is now.
inline constexpr char kReferenceLogProbabilities[] = "reference_log_probabilities";

inline constexpr char kRewardMargin[] = "reward_margin";
inline constexpr char kRewardAccuracy[] = "reward_accuracy";

// Gives a model the loss of direct preference optimisation (DPO), in which each pair has the weight 1. A sequence's
// reward is `beta` times its log-probability less the reference's, and a pair's loss is -log(sigmoid(margin)), where
// the margin is the chosen sequence's reward less the rejected one's.
void UsePreferenceLoss(Model& model, double beta);

// Returns doubles [sequences]: the sum of `log_probabilities` over each of `spans`, in a fixed order on any device.
at::Tensor SumOverSpans(const at::Tensor& log_probabilities, const at::Tensor& spans);

}  // namespace sluice

#endif  // SLUICE_MODELS_OBJECTIVES_H_
