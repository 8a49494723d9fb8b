// Compares each operation of nn/ops.h with plain ATen in double precision.
#include "sluice/nn/ops.h"

#include <deque>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/cross_entropy_loss.h"
#include "ATen/ops/gelu.h"
#include "ATen/ops/layer_norm.h"
#include "ATen/ops/randint.h"
#include "ATen/ops/randn.h"
#include "ATen/ops/silu.h"
#include "c10/core/GradMode.h"
#include "sluice/nn/backend/testing.h"
#include "sluice/runtime/memory_tracker.h"

namespace sluice {
namespace {

using Shape = std::vector<int64_t>;
using Tensors = std::vector<at::Tensor>;

class FusedTest : public EveryTargetTest {
 protected:
  at::Tensor Noise(const Shape& shape) { return at::randn(shape, generator_); }

  // `ours` gets the input and parameters of `shapes`, and `plain` the same values as tensors, the input first.
  void Compare(const at::Tensor& values, const std::vector<Shape>& shapes,
               const std::function<at::Tensor(const at::Tensor&, std::deque<Parameter>&)>& ours,
               const std::function<at::Tensor(const Tensors&)>& plain) {
    SCOPED_TRACE(values.sizes());
    const at::Tensor input = values.detach().requires_grad_();
    Tensors leaves = {values.to(at::kDouble).requires_grad_()};
    std::deque<Parameter> parameters;
    for (const Shape& shape : shapes) {
      // The gradients start non-zero, to check that the operations accumulate into them.
      parameters.push_back({.spec = {"p", shape}, .value = Noise(shape).requires_grad_(), .gradient = Noise(shape)});
      leaves.push_back(parameters.back().value.detach().to(at::kDouble).requires_grad_());
      leaves.back().mutable_grad() = parameters.back().gradient.to(at::kDouble);
    }
    const at::Tensor output = ours(input, parameters);
    const at::Tensor expected = plain(leaves);
    const at::Tensor outer = Noise(expected.sizes().vec());
    output.backward(outer);
    expected.backward(outer.to(at::kDouble));
    {
      const c10::NoGradGuard no_graph;
      queue_.Release();
    }
    ExpectClose(output, expected);
    ExpectClose(input.grad(), leaves[0].grad());
    for (size_t i = 0; i < shapes.size(); ++i) ExpectClose(parameters[i].gradient, leaves[i + 1].grad());
  }

  static void ExpectClose(const at::Tensor& actual, const at::Tensor& expected) {
    ASSERT_EQ(actual.sizes(), expected.sizes());
    EXPECT_LE(actual.sub(expected).abs().max().item<double>(), 4e-6 * (1 + expected.abs().max().item<double>()));
  }

  at::Generator generator_ = at::detail::createCPUGenerator(1);
  WeightGradientQueue queue_;
  LayerContext context_{queue_};
};

INSTANTIATE_TEST_SUITE_P(Targets, FusedTest, EveryTarget());

TEST_P(FusedTest, RowLayers) {
  for (const Shape& shape : {Shape{2}, Shape{3, 5, 38}, Shape{210, 400}}) {
    const Shape row = {shape.back()};
    // The second input reaches far into the activations' tails, and is strided.
    for (const at::Tensor& input : {Noise(shape), Noise({shape.rbegin(), shape.rend()}).mul(30).transpose(0, -1)}) {
      Compare(
          input, {row, row}, [](const at::Tensor& x, auto& p) { return LayerNorm(x, p[0], p[1], 1e-3); },
          [&](const Tensors& t) { return at::layer_norm(t[0], row, t[1], t[2], 1e-3); });
      Compare(
          input, {}, [](const at::Tensor& x, auto&) { return Gelu(x, nullptr); },
          [](const Tensors& t) { return at::gelu(t[0], "tanh"); });
      Compare(
          input, {row}, [](const at::Tensor& x, auto& p) { return Gelu(x, &p[0]); },
          [](const Tensors& t) { return at::gelu(t[0].add(t[1]), "tanh"); });
      Compare(
          input, {row}, [](const at::Tensor& x, auto& p) { return SwiGlu(x, &p[0]); },
          [](const Tensors& t) {
            const Tensors halves = t[0].add(t[1]).chunk(2, -1);
            return at::silu(halves[0]).mul(halves[1]);
          });
      queue_.Hold();
      Compare(
          input, {{7, row[0]}, {7}}, [&](const at::Tensor& x, auto& p) { return Linear(context_, x, p[0], &p[1]); },
          [](const Tensors& t) { return t[0].matmul(t[1].t()).add(t[2]); });
    }
  }
}

TEST_P(FusedTest, Attention) {
  for (const Shape& shape : {Shape{1, 1, 3, 1, 1}, Shape{2, 7, 3, 3, 5}, Shape{1, 64, 3, 2, 16},
                             Shape{2, 300, 3, 2, 70}, Shape{1, 530, 3, 1, 9}}) {
    Compare(
        Noise(shape), {}, [](const at::Tensor& x, auto&) { return CausalAttention(x, 0.2, 0); },
        [&](const Tensors& t) {
          const Tensors parts = t[0].permute({2, 0, 3, 1, 4}).unbind(0);
          const at::Tensor future = t[0].new_ones({shape[1], shape[1]}, at::kBool).triu(1);
          return parts[0]
              .matmul(parts[1].transpose(2, 3))
              .mul(0.2)
              .masked_fill(future, -INFINITY)
              .softmax(-1)
              .matmul(parts[2])
              .transpose(1, 2)
              .flatten(2);
        });
  }
}

TEST_P(FusedTest, TheHeadInAnyNumberOfChunksWithItsWeightGradientNowOrLater) {
  const at::Tensor drawn = at::randint(301, {4, 25}, generator_, at::kLong);
  const at::Tensor targets = drawn.masked_fill(drawn.lt(40), -100);
  for (const int64_t bytes : {1, 301 * 4 * 30, 1 << 20}) {
    for (const bool later : {false, true}) {
      if (later) queue_.Hold();
      Compare(
          Noise({4, 25, 9}), {{301, 9}},
          [&](const at::Tensor& x, auto& p) { return HeadCrossEntropy(context_, x, p[0], targets, -100, bytes); },
          [&](const Tensors& t) {
            return at::cross_entropy_loss(t[0].matmul(t[1].t()).flatten(0, 1), targets.flatten(), {},
                                          at::Reduction::None)
                .view({4, 25});
          });
    }
  }
}

TEST_P(FusedTest, TheHeadHoldsOneChunkOfLogitsAndRefusesAWrongTarget) {
  const Parameter table{.spec = {"table"}, .value = Noise({4000, 8}).requires_grad_(), .gradient = Noise({4000, 8})};
  const at::Tensor input = Noise({500, 8}).requires_grad_();
  const at::Tensor targets = at::randint(4000, {500}, generator_, at::kLong);
  const MemoryTracker tracker(at::kCPU);
  HeadCrossEntropy(context_, input, table, targets, -100, 400'000).sum().backward();
  EXPECT_GT(tracker.peak(), 390'000);
  EXPECT_LT(tracker.peak(), 500'000) << "all logits take 8,000,000";
  EXPECT_THROW(HeadCrossEntropy(context_, input, table, targets.add(4000), -100), c10::Error);
}

TEST_P(FusedTest, WhatIsNotFiniteShows) {
  const at::Tensor qkv = Noise({1, 20, 3, 1, 4});
  for (const float poison : {NAN, INFINITY}) {
    qkv[0][5].fill_(poison);
    EXPECT_FALSE(CausalAttention(qkv, 1, 0)[0][19].isfinite().any().item<bool>());
    EXPECT_FALSE(Gelu(qkv, nullptr)[0][5].isfinite().any().item<bool>());
  }
}

}  // namespace
}  // namespace sluice
