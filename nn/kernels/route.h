// The router's arithmetic for one token, for the CPU and for CUDA.
//
// `Lanes` stands for the threads that share the token. Each takes every Lanes::kCount-th expert from Lanes::Index(),
// and Lanes::Sum() and Lanes::Max() reduce a number over all of them.

#ifndef SLUICE_NN_KERNELS_ROUTE_H_
#define SLUICE_NN_KERNELS_ROUTE_H_

#include <cmath>
#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels {

struct Choice {
  float logit;
  int64_t expert;
};

// Returns the best expert that ranks below `previous`. NaN ranks last, so that every token gets distinct experts.
template <typename Lanes>
SLUICE_HOST_DEVICE Choice NextChoice(const float* logits, int64_t experts, Choice previous) {
  Choice best{-INFINITY, experts};
  for (int64_t expert = Lanes::Index(); expert < experts; expert += Lanes::kCount) {
    const float logit = fmaxf(logits[expert], -INFINITY);
    const bool free = logit < previous.logit || (logit == previous.logit && expert > previous.expert);
    if (free && (logit > best.logit || best.expert == experts)) best = {logit, expert};
  }
  const float logit = Lanes::Max(best.logit);
  return {logit, static_cast<int64_t>(-Lanes::Max(-static_cast<float>(best.logit == logit ? best.expert : experts)))};
}

template <typename Lanes>
SLUICE_HOST_DEVICE void RouteToken(const Route& args, int64_t token) {
  float* const scores = args.scores + token * args.experts;
  int32_t* const chosen = args.chosen + token * args.top_k;
  float* const weights = args.weights + token * args.top_k;
  if (args.row_lengths != nullptr && token % args.length >= args.row_lengths[token / args.length]) {
    for (int64_t expert = Lanes::Index(); expert < args.experts; expert += Lanes::kCount) scores[expert] = 0;
    for (int64_t i = Lanes::Index(); i < args.top_k; i += Lanes::kCount) {
      chosen[i] = -1;
      weights[i] = 0;
    }
    return;
  }
  Choice choice{INFINITY, -1};
  float largest = 0;
  float chosen_sum = 0;
  for (int64_t i = 0; i < args.top_k; ++i) {
    choice = NextChoice<Lanes>(scores, args.experts, choice);
    if (i == 0) largest = choice.logit;
    const float odds = expf(choice.logit - largest);
    chosen_sum += odds;
    if (i % Lanes::kCount != Lanes::Index()) continue;
    chosen[i] = static_cast<int32_t>(choice.expert);
    weights[i] = odds;
  }
  float sum = 0;
  for (int64_t expert = Lanes::Index(); expert < args.experts; expert += Lanes::kCount) {
    scores[expert] = expf(scores[expert] - largest);
    sum += scores[expert];
  }
  sum = Lanes::Sum(sum);
  for (int64_t expert = Lanes::Index(); expert < args.experts; expert += Lanes::kCount) scores[expert] /= sum;
  for (int64_t i = Lanes::Index(); i < args.top_k; i += Lanes::kCount)
    weights[i] /= args.renormalise ? chosen_sum : sum;
}

template <typename Lanes>
SLUICE_HOST_DEVICE void RouteTokenBackward(const RouteBackward& args, int64_t token) {
  const Route& route = args.forward;
  const float* const probabilities = route.scores + token * route.experts;
  const int64_t first = token * route.top_k;
  // A softmax's backward pass subtracts the gradient's mean under the probabilities. Renormalised weights are a softmax
  // over the chosen experts alone.
  float chosen_mean = 0;
  for (int64_t i = first; i < first + route.top_k; ++i) chosen_mean += route.weights[i] * args.weight_gradient[i];
  float mean = 0;
  for (int64_t expert = Lanes::Index(); args.sum_gradient != nullptr && expert < route.experts; expert += Lanes::kCount)
    mean += probabilities[expert] * args.sum_gradient[expert];
  mean = Lanes::Sum(mean) + (route.renormalise ? 0 : chosen_mean);
  for (int64_t expert = Lanes::Index(); expert < route.experts; expert += Lanes::kCount) {
    float gradient = probabilities[expert] * ((args.sum_gradient != nullptr ? args.sum_gradient[expert] : 0) - mean);
    for (int64_t i = first; i < first + route.top_k; ++i) {
      if (route.chosen[i] == expert)
        gradient += route.weights[i] * (args.weight_gradient[i] - (route.renormalise ? chosen_mean : 0));
    }
    args.result[token * route.experts + expert] = gradient;
  }
}

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_ROUTE_H_
