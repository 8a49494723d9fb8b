#include "sluice/nn/ops/lm_head.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ATen/core/Reduction.h"
#include "ATen/ops/cross_entropy_loss.h"
#include "ATen/ops/tensor.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/matmul.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/nn/ops/linear.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

// A chunk of tokens whose logits exist at the same time.
class Chunk {
 public:
  // The logits are a sum of terms, each the matmul of one of `inputs` and one of `matrices`, in the same precision.
  Chunk(Tensors matrices, Tensors inputs, at::Tensor targets, const HeadOptions& options)
      : matrices_(std::move(matrices)),
        inputs_(std::move(inputs)),
        targets_(std::move(targets)),
        ignored_(options.ignored),
        soft_cap_(options.soft_cap) {}

  // Writes each token's loss to `losses` unless that is undefined. With a `scale`, also turns the logits in place into
  // the gradient of the losses' sum, in which each loss is multiplied by `scale` and by its entry in `weights`.
  void CrossEntropy(const at::Tensor& losses, std::optional<double> scale, const at::Tensor& weights) {
    if (!logits_.defined()) ComputeLogits();
    const kernels::Kernels* backend = KernelsFor(logits_);
    if (backend == nullptr || (losses.defined() && losses.scalar_type() != at::kFloat))
      return ReferenceCrossEntropy(losses, scale, weights);
    const at::Tensor factors = weights.defined() ? weights.to(at::kFloat) : weights;
    RunKernel(*backend, logits_,
              kernels::CrossEntropy{KernelDtype(logits_), logits_.size(0), logits_.size(1), Address(logits_),
                                    logits_.stride(0), Address<int64_t>(targets_), ignored_, Address<float>(losses),
                                    scale.has_value(), static_cast<float>(scale.value_or(0)), Address<float>(factors),
                                    static_cast<float>(soft_cap_)});
  }

  // WriteInputGradient() and AddTableGradient() need CrossEntropy() to have turned the logits into their gradient.
  void WriteInputGradient(size_t term, const at::Tensor& result) const {
    ForEachPart(term, [&](int64_t first, const at::Tensor& logits, const at::Tensor& matrix) {
      Matmul(result, logits, matrix, {.added = first == 0 ? at::Tensor() : result});
    });
  }
  void AddTableGradient(size_t term, const at::Tensor& sums) const {
    ForEachPart(term, [&](int64_t first, const at::Tensor& logits, const at::Tensor& matrix) {
      const at::Tensor part = sums.narrow(0, first, matrix.size(0));
      Matmul(part, {logits, /*turned=*/true}, inputs_[term], {.added = part});
    });
  }

  bool has_logits() const { return logits_.defined(); }
  void DropLogits() { logits_.reset(); }

 private:
  // Calls `body` for each slice of the vocabulary, with the slice's first class, its logits and its rows of the table.
  // cuBLAS's fast kernels need sizes that are multiples of 8, so on a GPU any classes left over are a slice of their
  // own.
  void ForEachPart(size_t term, absl::FunctionRef<void(int64_t, const at::Tensor&, const at::Tensor&)> body) const {
    const at::Tensor& matrix = matrices_[term];
    const int64_t classes = matrix.size(0);
    const int64_t cut = classes / 8 * 8;
    if (matrix.is_cpu() || cut == 0 || cut == classes) return body(0, logits_, matrix);
    body(0, logits_.slice(1, 0, cut), matrix.slice(0, 0, cut));
    body(cut, logits_.slice(1, cut), matrix.slice(0, cut));
  }

  void ComputeLogits() {
    // cuBLAS and the kernel's vector loads need aligned rows, which a vocabulary such as GPT-2's would not give.
    constexpr int64_t kAlignment = 64;
    const int64_t classes = matrices_[0].size(0);
    const int64_t stride = (classes + kAlignment - 1) / kAlignment * kAlignment;
    logits_ = inputs_[0].new_empty({inputs_[0].size(0), stride}).narrow(1, 0, classes);
    for (size_t term = 0; term < inputs_.size(); ++term) {
      ForEachPart(term, [&](int64_t /*first*/, const at::Tensor& logits, const at::Tensor& matrix) {
        Matmul(logits, inputs_[term], {matrix, /*turned=*/true}, {.added = term == 0 ? at::Tensor() : logits});
      });
    }
  }

  void ReferenceCrossEntropy(const at::Tensor& losses, std::optional<double> scale, const at::Tensor& weights) const {
    const at::Tensor left_out = targets_.eq(ignored_).unsqueeze(1);
    const at::Tensor places = targets_.unsqueeze(1).masked_fill(left_out, 0);
    const at::Tensor capped = SoftCap(logits_, soft_cap_);
    const at::Tensor scores = capped.log_softmax(1, c10::promoteTypes(logits_.scalar_type(), at::kFloat));
    if (losses.defined()) losses.copy_(scores.gather(1, places).neg().masked_fill(left_out, 0).squeeze(1));
    if (!scale) return;
    const at::Tensor each =
        weights.defined() ? weights.to(scores.scalar_type()).unsqueeze(1) : scores.new_ones(places.sizes());
    const at::Tensor factors = each.mul(*scale).masked_fill(left_out, 0);
    scores.exp_().mul_(factors).scatter_add_(1, places, factors.neg());
    if (soft_cap_ != 0) scores.addcmul_(scores.clone(), capped.square(), -1 / (soft_cap_ * soft_cap_));
    logits_.copy_(scores);
  }

  const Tensors matrices_;
  const Tensors inputs_;
  const at::Tensor targets_;
  const int64_t ignored_;
  const double soft_cap_;
  // The logits, or their gradient after CrossEntropy() with a scale.
  at::Tensor logits_;
};

// Divides the scored tokens into chunks of nearly equal size.
struct Chunking {
  Chunking(int64_t tokens, const at::Tensor& matrix, std::optional<int64_t> chunk_bytes) : tokens(tokens) {
    const int64_t bytes = chunk_bytes.value_or(HeadChunkBytes(matrix.is_cpu()));
    // The CPU's 16-bit matmuls go through an fp32 result.
    const int64_t element = std::max<int64_t>(matrix.element_size(), matrix.is_cpu() ? sizeof(float) : 0);
    const int64_t most = std::max<int64_t>(1, bytes / (std::max<int64_t>(1, matrix.size(0)) * element));
    chunks = (tokens + most - 1) / most;
  }

  // Returns one chunk's rows of a tensor that has a row for each scored token. An undefined tensor stays undefined.
  at::Tensor Part(const at::Tensor& rows, int64_t chunk) const {
    return rows.defined() ? rows.slice(0, tokens * chunk / chunks, tokens * (chunk + 1) / chunks) : rows;
  }

  int64_t tokens;
  int64_t chunks;
};

Tensors Each(const Tensors& tensors, absl::FunctionRef<at::Tensor(const at::Tensor&)> map) {
  Tensors results;
  for (const at::Tensor& tensor : tensors) results.push_back(map(tensor));
  return results;
}

at::Tensor Flat(const at::Tensor& tensor) { return tensor.contiguous().view(-1); }

}  // namespace

ScoredTokens::ScoredTokens(const at::Tensor& targets, const at::Tensor& host_targets, int64_t ignored, int64_t classes)
    : count_(targets.numel()) {
  const at::Tensor& known = targets.is_cpu() ? targets : host_targets;
  if (!known.defined() || !known.is_cpu()) return;
  const at::Tensor flat = known.contiguous();
  std::vector<int64_t> tokens;
  for (int64_t token = 0; const int64_t target : std::span(flat.const_data_ptr<int64_t>(), flat.numel())) {
    TORCH_CHECK(target == ignored || (target >= 0 && target < classes), "the target ", target,
                " is outside the vocabulary of ", classes);
    if (target != ignored) tokens.push_back(token);
    ++token;
  }
  if (std::ssize(tokens) == count_) return;
  std::vector<int64_t> rows(count_, std::ssize(tokens));
  count_ = std::ssize(tokens);
  for (int64_t row = 0; row < count_; ++row) rows[tokens[row]] = row;
  tokens_ = Upload(at::tensor(tokens), targets.device());
  rows_ = Upload(at::tensor(rows), targets.device());
}

at::Tensor ScoredTokens::Gather(const at::Tensor& all) const {
  return tokens_.defined() ? all.index_select(0, tokens_) : all;
}

at::Tensor ScoredTokens::Room(const at::Tensor& like, at::IntArrayRef row_shape, at::ScalarType dtype) const {
  at::DimVector shape = {count_ + (rows_.defined() ? 1 : 0)};
  shape.append(row_shape.begin(), row_shape.end());
  at::Tensor room = like.new_empty(shape, dtype);
  if (rows_.defined()) room[count_].zero_();
  return room;
}

at::Tensor ScoredTokens::Scatter(const at::Tensor& rows) const {
  return rows_.defined() ? rows.index_select(0, rows_) : rows;
}

at::Tensor SoftCap(const at::Tensor& logits, double cap) {
  return cap == 0 ? logits : logits.to(c10::promoteTypes(logits.scalar_type(), at::kFloat)).div(cap).tanh().mul(cap);
}

at::Tensor LmHeadLosses(LayerContext& context, const at::Tensor& given, const Parameter& table,
                        const at::Tensor& targets, const HeadOptions& options) {
  const at::Tensor input = CastForMatmul(context, given, table);
  TORCH_CHECK(input.dim() > 0 && input.sizes().slice(0, input.dim() - 1) == targets.sizes(), "targets ",
              targets.sizes(), " do not fit an input of ", input.sizes());
  TORCH_CHECK(targets.device() == input.device(), "the targets are on ", targets.device(), ", but the input is on ",
              input.device());
  Tensors terms = {input};
  ParameterStack tables = {&table};
  if (options.adapter) {
    terms.push_back(CastForMatmul(context, options.adapter->hidden, table));
    tables.push_back(options.adapter->up);
  }
  const auto rows_of = [&](const at::Tensor& term) { return term.reshape({targets.numel(), term.size(-1)}); };
  if (ReferenceScope::active()) {
    at::Tensor logits = rows_of(input).matmul(table.value.t());
    if (options.adapter) logits = logits.add(rows_of(terms[1]).matmul(tables[1]->value.t()));
    return at::cross_entropy_loss(SoftCap(logits, options.soft_cap), targets.flatten(), {}, at::Reduction::None,
                                  options.ignored)
        .view(targets.sizes());
  }
  Tensors matrices;
  for (const Parameter* each : tables) matrices.push_back(each->ValueIn(context.precision));
  const ScoredTokens scored(targets, options.host_targets, options.ignored, matrices[0].size(0));
  const Chunking chunking(scored.count(), matrices[0], options.chunk_bytes);
  // Logits that wait for the backward pass are held for every microbatch in flight, so only small ones do.
  const bool keeps_logits = chunking.chunks == 1 && scored.count() * matrices[0].size(0) * input.element_size() <=
                                                        HeadChunkBytes(/*on_cpu=*/true);
  const bool eager = options.known_gradient.has_value();
  const bool trains = std::ranges::any_of(tables, [](const Parameter* each) { return each->spec.trainable; });
  // On a GPU the memory is worth more than the freedom to schedule.
  const bool defers = eager && options.waiting != nullptr && keeps_logits && input.is_cpu() && table.spec.trainable;
  if (eager && !defers && options.waiting != nullptr) options.waiting->RunAll();
  const auto deferred = std::make_shared<std::function<void()>>();
  const auto chunks = std::make_shared<std::vector<Chunk>>();
  const auto room_for = [scored](const at::Tensor& term) {
    return scored.Room(term, term.size(-1), term.scalar_type());
  };
  const auto write_input_gradients = [chunking](const Chunk& chunk, int64_t index, const Tensors& results) {
    for (size_t term = 0; term < results.size(); ++term)
      chunk.WriteInputGradient(term, chunking.Part(results[term], index));
  };
  const auto add_table_gradients = [tables](const Chunk& chunk) {
    const Untracked untracked;
    for (size_t term = 0; term < tables.size(); ++term) {
      if (tables[term]->spec.trainable) chunk.AddTableGradient(term, tables[term]->gradient);
    }
  };

  const auto forward = [&](Tensors& saved) {
    const Untracked untracked;
    const Tensors inputs = Each(terms, [&](const at::Tensor& term) { return scored.Gather(rows_of(term.detach())); });
    const at::Tensor wanted = scored.Gather(Flat(targets));
    const at::Tensor weights = eager && options.weights.defined()
                                   ? scored.Gather(Flat(options.weights.expand(targets.sizes())))
                                   : at::Tensor();
    const at::Tensor losses = scored.Room(input, {}, table.spec.dtype);
    saved = eager ? Each(terms, room_for) : terms;
    for (int64_t i = 0; i < chunking.chunks; ++i) {
      Chunk chunk(matrices, Each(inputs, [&](const at::Tensor& rows) { return chunking.Part(rows, i); }),
                  chunking.Part(wanted, i), options);
      chunk.CrossEntropy(chunking.Part(losses, i), options.known_gradient, chunking.Part(weights, i));
      if (eager) write_input_gradients(chunk, i, saved);
      if (defers) *deferred = options.waiting->Add(std::bind_front(add_table_gradients, chunk));
      if (eager && !defers) add_table_gradients(chunk);
      if (!keeps_logits) chunk.DropLogits();
      if (!eager) chunks->push_back(std::move(chunk));
    }
    return Tensors{scored.Scatter(losses).view(targets.sizes())};
  };
  const auto backward = [=, &queue = context.weight_gradients, leading = targets.sizes().vec()](
                            const Tensors& gradients, const Tensors& saved) {
    const Untracked untracked;
    const auto for_all_tokens = [&](const at::Tensor& rows) {
      std::vector<int64_t> shape = leading;
      shape.push_back(rows.size(1));
      return scored.Scatter(rows).view(shape);
    };
    if (defers) queue.Submit(std::exchange(*deferred, nullptr));
    if (eager) return Each(saved, for_all_tokens);
    const at::Tensor weights = scored.Gather(Flat(gradients[0]));
    const Tensors of_inputs = Each(saved, room_for);
    for (int64_t i = 0; Chunk& chunk : *chunks) {
      const at::Tensor factors = chunking.Part(weights, i);
      chunk.CrossEntropy({}, 1, factors);
      write_input_gradients(chunk, i++, of_inputs);
      if (trains) {
        queue.Submit([chunks, &chunk, add_table_gradients, factors] {
          const Untracked still;
          if (!chunk.has_logits()) chunk.CrossEntropy({}, 1, factors);
          add_table_gradients(chunk);
          chunk.DropLogits();
        });
      }
      if (!keeps_logits || !trains) chunk.DropLogits();
    }
    return Each(of_inputs, for_all_tokens);
  };
  return WithGradientRule(terms, forward, {backward, trains})[0];
}

}  // namespace sluice
