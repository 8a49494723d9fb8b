#include "sluice/nn/head.h"

#include <algorithm>
#include <memory>
#include <span>

#include "ATen/core/LegacyTypeDispatch.h"
#include "ATen/core/Reduction.h"
#include "ATen/ops/cross_entropy_loss.h"
#include "sluice/comm/gradient_rule.h"
#include "sluice/nn/kernels/rows.h"
#include "sluice/nn/matmul.h"
#include "sluice/nn/parallel.h"
#include "sluice/nn/plain.h"

namespace sluice {
namespace {

// A stretch of the tokens.
class Chunk {
 public:
  // `matrix` is the table in the precision of the inputs.
  Chunk(const Parameter& table, at::Tensor matrix, at::Tensor inputs, at::Tensor targets, int64_t ignored)
      : table_(table),
        matrix_(std::move(matrix)),
        inputs_(std::move(inputs)),
        targets_(std::move(targets)),
        ignored_(ignored) {}

  // Keeps what the next two need.
  void Score() {
    scores_ = inputs_.new_empty({inputs_.size(0), table_.value.size(0)});
    Matmul(scores_, inputs_, matrix_.t());
    if (scores_.is_cpu()) scores_ = scores_.to(table_.spec.dtype);
    if (!SuitsKernels(scores_)) {
      scores_ = scores_.log_softmax(1, table_.spec.dtype);
      return;
    }
    log_sums_.resize(scores_.size(0));
    ForEachRow([&](int64_t i, std::span<float> row, float*) {
      log_sums_[i] = kernels::LogSumExp(row.data(), std::ssize(row), 1);
    });
  }

  void WriteLosses(const at::Tensor& losses) {
    if (SuitsKernels(scores_)) {
      return ForEachRow([&, out = losses.mutable_data_ptr<float>()](int64_t i, std::span<float>, const float* chosen) {
        out[i] = chosen == nullptr ? 0 : log_sums_[i] - *chosen;
      });
    }
    losses.copy_(scores_.gather(1, Places()).squeeze(1).neg().masked_fill(targets_.eq(ignored_), 0));
  }

  // Turns the scores into the gradient of the logits, given the contiguous one of the losses.
  void Differentiate(const at::Tensor& outer) {
    if (!scores_.defined()) Score();
    if (SuitsKernels(scores_)) {
      ForEachRow([&, factors = outer.const_data_ptr<float>()](int64_t i, std::span<float> row, float* chosen) {
        kernels::Exponentiate(row.data(), std::ssize(row), 1, log_sums_[i], chosen == nullptr ? 0 : factors[i]);
        if (chosen != nullptr) *chosen -= factors[i];
      });
    } else {
      const at::Tensor factors = outer.masked_fill(targets_.eq(ignored_), 0).unsqueeze(1);
      scores_.exp_().mul_(factors).scatter_add_(1, Places(), factors.neg());
    }
    scores_ = scores_.to(matrix_.scalar_type());
  }

  void WriteInputGradient(const at::Tensor& result) const { Matmul(result, scores_, matrix_); }

  void AddTableGradient(const at::Tensor& outer) {
    if (!scores_.defined()) Differentiate(outer);
    Matmul(table_.gradient, scores_.t(), inputs_, table_.gradient);
    Forget();
  }

  void Forget() { scores_.reset(); }

 private:
  at::Tensor Places() const { return targets_.masked_fill(targets_.eq(ignored_), 0).unsqueeze(1); }

  // Calls `body` with each token's number, its row, and its target's place in that, which is null if it is ignored.
  template <typename Body>
  void ForEachRow(const Body& body) {
    const int64_t count = scores_.size(1);
    float* const scores = scores_.mutable_data_ptr<float>();
    const auto* const targets = targets_.const_data_ptr<int64_t>();
    ParallelFor(scores_.size(0), RowGrain(count), [&](int64_t start, int64_t end) {
      for (int64_t i = start; i < end; ++i) {
        TORCH_CHECK(targets[i] == ignored_ || (targets[i] >= 0 && targets[i] < count), "the target ", targets[i],
                    " is outside the vocabulary of ", count);
        body(i, std::span(scores + i * count, count),
             targets[i] == ignored_ ? nullptr : scores + i * count + targets[i]);
      }
    });
  }

  const Parameter& table_;
  const at::Tensor matrix_;
  const at::Tensor inputs_;
  const at::Tensor targets_;
  const int64_t ignored_;
  // The logits, or off the CPU their log-softmax, and later their gradient.
  at::Tensor scores_;
  std::vector<float> log_sums_;
};

}  // namespace

at::Tensor HeadCrossEntropy(LayerContext& context, const at::Tensor& given, const Parameter& table,
                            const at::Tensor& targets, int64_t ignored, std::optional<int64_t> chunk_bytes) {
  const at::Tensor& matrix = table.ValueIn(context.precision);
  const at::Tensor input = matrix.is_same(table.value) ? given : given.to(context.precision);
  TORCH_CHECK(input.dim() > 0 && input.sizes().slice(0, input.dim() - 1) == targets.sizes(), "targets ",
              targets.sizes(), " do not fit an input of ", input.sizes());
  TORCH_CHECK(targets.device() == input.device(), "the targets are on ", targets.device(), ", but the input is on ",
              input.device());
  if (PlainAutogradScope::active()) {
    const at::Tensor logits = input.reshape({targets.numel(), input.size(-1)}).matmul(table.value.t());
    return at::cross_entropy_loss(logits, targets.flatten(), {}, at::Reduction::None, ignored).view(targets.sizes());
  }
  const int64_t bytes = chunk_bytes.value_or(input.is_cpu() ? int64_t{64} << 20 : int64_t{1} << 30);
  const int64_t size = std::max<int64_t>(1, bytes / (table.value.size(0) * table.value.element_size()));
  const int64_t tokens = targets.numel();
  const auto rows = [size, tokens](const at::Tensor& tensor) {
    return tensor.reshape({tokens, tensor.size(-1)}).split(size);
  };
  const auto numbers = [size](const at::Tensor& tensor) { return tensor.contiguous().flatten().split(size); };
  const auto chunks = std::make_shared<std::vector<Chunk>>();

  const auto forward = [&] {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    at::Tensor losses = table.value.new_empty(targets.sizes());
    const std::vector<at::Tensor> inputs = rows(input.detach());
    const std::vector<at::Tensor> wanted = numbers(targets);
    for (size_t i = 0; const at::Tensor& part : numbers(losses)) {
      chunks->emplace_back(table, matrix, inputs[i], wanted[i], ignored).Score();
      chunks->back().WriteLosses(part);
      if (inputs.size() > 1) chunks->back().Forget();
      ++i;
    }
    return losses;
  };
  const auto backward = [&queue = context.weight_gradients, trainable = table.spec.trainable, chunks, rows, numbers](
                            const at::Tensor& gradient, const at::Tensor& kept) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    at::Tensor result = kept.new_empty(kept.sizes());
    const std::vector<at::Tensor> results = rows(result);
    const std::vector<at::Tensor> outer = numbers(gradient);
    for (size_t i = 0; i < outer.size(); ++i) {
      Chunk& chunk = (*chunks)[i];
      chunk.Differentiate(outer[i]);
      chunk.WriteInputGradient(results[i]);
      if (trainable) queue.Submit([chunks, &chunk, factors = outer[i]] { chunk.AddTableGradient(factors); });
      if (outer.size() > 1 || !trainable) chunk.Forget();
    }
    return result;
  };
  return WithGradientRule(input, forward, {.backward = backward, .keeps_input = true, .weight = table.value});
}

}  // namespace sluice
