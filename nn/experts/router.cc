#include "sluice/nn/experts/router.h"

#include "ATen/ops/arange.h"
#include "c10/core/impl/LocalDispatchKeySet.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/matmul.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

Routing ReferenceRoute(const at::Tensor& input, const RouterSpec& spec) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor& matrix = spec.weight->value;
  const int64_t experts = matrix.size(0);
  const at::Tensor logits = input.flatten(0, 1).to(matrix.scalar_type()).mm(matrix.t());
  at::Tensor chosen = logits.argsort(/*stable=*/true, 1, /*descending=*/true).narrow(1, 0, spec.top_k);
  at::Tensor probabilities = logits.softmax(1);
  at::Tensor weights = spec.renormalise ? logits.gather(1, chosen).softmax(1) : probabilities.gather(1, chosen);
  if (spec.row_lengths.defined()) {
    const at::Tensor padding =
        at::arange(input.size(1), chosen.options()).ge(spec.row_lengths.unsqueeze(1)).view({-1, 1});
    chosen = chosen.masked_fill(padding, experts);
    probabilities = probabilities.masked_fill(padding, 0);
    weights = weights.masked_fill(padding, 0);
  }
  const at::Tensor flat = chosen.flatten();
  const at::Tensor order = flat.argsort(/*stable=*/true, 0, /*descending=*/false);
  const at::Tensor counts = flat.new_zeros({experts + 1}).scatter_add_(0, flat, flat.new_ones(flat.sizes()));
  return {weights.reshape({-1, 1}),
          probabilities.sum(0),
          counts.narrow(0, 0, experts).to(at::kInt),
          order.argsort().masked_fill(flat.eq(experts), -1).view(chosen.sizes()).to(at::kInt),
          order.unsqueeze(1).to(at::kInt),
          order.floor_divide(spec.top_k).unsqueeze(1).to(at::kInt)};
}

// `results` starts with the probabilities, the chosen experts and the weights.
kernels::Route RouteArgs(const Tensors& results, bool renormalise) {
  return {.tokens = results[0].size(0),
          .experts = results[0].size(1),
          .top_k = results[1].size(1),
          .renormalise = renormalise,
          .scores = Address<float>(results[0]),
          .chosen = Address<int32_t>(results[1]),
          .weights = Address<float>(results[2])};
}

}  // namespace

Routing Route(LayerContext& context, const at::Tensor& input, const RouterSpec& spec) {
  const Parameter& router = *spec.weight;
  const kernels::Kernels* backend = KernelsFor(input);
  if (backend == nullptr || router.value.scalar_type() != at::kFloat) return ReferenceRoute(input, spec);
  const int64_t tokens = input.size(0) * input.size(1);
  const int64_t experts = router.value.size(0);
  const int64_t choices = tokens * spec.top_k;
  const auto integers = [&](at::IntArrayRef shape) { return input.new_empty(shape, at::kInt); };
  Routing routing{.counts = integers({experts}),
                  .rows = integers({tokens, spec.top_k}),
                  .row_choices = integers({choices, 1}),
                  .row_tokens = integers({choices, 1})};
  const auto forward = [&](Tensors& saved) {
    const Untracked untracked;
    saved = {input.new_empty({tokens, experts}, at::kFloat), integers({tokens, spec.top_k}),
             input.new_empty({choices, 1}, at::kFloat), router.spec.trainable ? input : at::Tensor()};
    Matmul(saved[0], input.to(at::kFloat), {router.value, /*turned=*/true});
    kernels::Route args = RouteArgs(saved, spec.renormalise);
    args.row_lengths = Address<int32_t>(spec.row_lengths);
    args.length = input.size(1);
    RunKernel(*backend, input, args);
    RunKernel(*backend, input,
              kernels::SortByExpert{choices, experts, spec.top_k, args.chosen, Address<int32_t>(routing.counts),
                                    Address<int32_t>(routing.rows), Address<int32_t>(routing.row_choices),
                                    Address<int32_t>(routing.row_tokens)});
    return Tensors{saved[2], saved[0].sum(0)};
  };
  const auto backward = [backend, &router, &queue = context.weight_gradients, renormalise = spec.renormalise,
                         shape = input.sizes().vec(),
                         dtype = input.scalar_type()](const Tensors& gradients, const Tensors& saved) {
    const Untracked untracked;
    const at::Tensor of_weights =
        gradients[0].defined() ? gradients[0].contiguous() : saved[2].new_zeros(saved[2].sizes());
    const at::Tensor of_sums = gradients[1].defined() ? gradients[1].contiguous() : at::Tensor();
    at::Tensor of_logits = saved[0].new_empty(saved[0].sizes());
    RunKernel(*backend, of_logits,
              kernels::RouteBackward{RouteArgs(saved, renormalise), Address<float>(of_weights), Address<float>(of_sums),
                                     Address<float>(of_logits)});
    of_logits = of_logits.to(dtype);
    at::Tensor result = of_logits.new_empty(shape);
    Matmul(result, of_logits, router.ValueIn(dtype));
    if (router.spec.trainable) {
      queue.Submit([&router, of_logits, x = saved[3].detach()] {
        const Untracked still;
        Matmul(router.gradient, {of_logits, /*turned=*/true}, x, {.added = router.gradient});
      });
    }
    return Tensors{std::move(result)};
  };
  const Tensors outputs = WithGradientRule(Tensors{input}, forward, {backward, router.spec.trainable});
  routing.weights = outputs[0];
  routing.probability_sums = outputs[1];
  return routing;
}

at::Tensor BalancingLoss(const Routing& routing, int64_t tokens) {
  const auto count = static_cast<double>(tokens);
  return routing.probability_sums.mul(routing.counts)
      .sum()
      .mul(static_cast<double>(routing.counts.numel()) / (count * count));
}

}  // namespace sluice
