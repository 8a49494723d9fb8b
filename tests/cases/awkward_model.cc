#include "sluice/tests/cases/awkward_model.h"

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/core/jit_type.h"
#include "ATen/ops/cross_entropy_loss.h"
#include "ATen/ops/dropout.h"
#include "ATen/ops/embedding.h"
#include "ATen/ops/linear.h"
#include "ATen/ops/randint.h"
#include "sluice/nn/ops.h"

namespace sluice {
namespace {

constexpr int64_t kVocabulary = 11;
constexpr int64_t kWidth = 13;

Value Pack(std::vector<Value> items) { return c10::ivalue::Tuple::create(std::move(items)); }
const Value& Item(const Value& tuple, size_t index) { return tuple.toTupleRef().elements()[index]; }
const at::Tensor& Tensor(const Value& tuple, size_t index) { return Item(tuple, index).toTensor(); }

// With `plain`, ATen's own operations stand in for those of nn/ops.h.
Model MakeModel(double dropout, bool plain) {
  const auto linear = [plain](LayerContext& context, const at::Tensor& x, const Parameter& weight,
                              const Parameter* bias = nullptr) {
    return plain ? at::linear(x, weight.value, bias == nullptr ? at::Tensor() : bias->value)
                 : Linear(context, x, weight, bias);
  };
  const ParameterSpec table{"table", {kVocabulary, kWidth}, Normal(0.5)};
  const auto square = [](std::string name, bool trainable = true) {
    return ParameterSpec{std::move(name), {kWidth, kWidth}, Normal(0.3), at::kFloat, trainable};
  };
  Model model{.loss = [](const Value& logits, const Value& targets, LayerContext&) {
    const at::Tensor flat = targets.toTensor().flatten();
    return LossTerms{at::cross_entropy_loss(logits.toTensor().flatten(0, -2), flat, {}, at::Reduction::Sum),
                     flat.ne(-100).sum()};
  }};
  const auto add = [&](std::string name, std::function<Layer(LayerBuilder&)> build) {
    model.layers.push_back({std::move(name), std::move(build)});
  };

  // No parameter, and no gradient in or out.
  add("integers", [](LayerBuilder&) -> Layer {
    return
        [](const Value& in, LayerContext&) { return Pack({in, in.toTensor().ge(3), in.toTensor().size(1) % 2 == 1}); };
  });
  // From here on: (x, skip, extra, mask, whether to use extra).
  add("embed", [=](LayerBuilder& builder) -> Layer {
    return [=, &weight = builder.Declare(table), &extra = builder.Declare(square("extra"))](const Value& in,
                                                                                            LayerContext& context) {
      const at::Tensor x =
          plain ? at::embedding(weight.value, Tensor(in, 0)) : Embedding(context, Tensor(in, 0), weight);
      return Pack({x, x, linear(context, x, extra), Item(in, 1), Item(in, 2)});
    };
  });
  const auto add_inner = [&](const std::string& name, const ParameterSpec& spec, auto body) {
    add(name, [=](LayerBuilder& builder) -> Layer {
      return [=, &weight = builder.Declare(spec)](const Value& in, LayerContext& context) {
        return Pack({body(Tensor(in, 0), weight, context), Item(in, 1), Item(in, 2), Item(in, 3), Item(in, 4)});
      };
    });
  };
  add_inner("twice", square("twice"), [=](const at::Tensor& x, const Parameter& weight, LayerContext& context) {
    return at::dropout(linear(context, linear(context, x, weight).tanh(), weight), dropout, true).add(x);
  });
  add_inner("in place", {"scale", {kWidth}, Normal(1)},
            [](const at::Tensor& x, const Parameter& weight, LayerContext&) {
              return x.mul_(0.5).mul(weight.value).transpose(0, 2).contiguous().transpose(0, 2);
            });
  add_inner("frozen", square("frozen", false),
            [=](const at::Tensor& x, const Parameter& weight, LayerContext& context) {
              return linear(context, x, weight).sin();
            });
  add_inner("tied", table, [=](const at::Tensor& x, const Parameter& weight, LayerContext&) {
    return at::dropout(x.matmul(weight.value.t()).softmax(-1), dropout, true).matmul(weight.value).add(x);
  });
  add("merge", [](LayerBuilder&) -> Layer {
    return [](const Value& in, LayerContext&) {
      c10::Dict<std::string, at::Tensor> out;
      out.insert("x", Item(in, 4).toBool() ? Tensor(in, 0).add(Tensor(in, 2)) : Tensor(in, 0));
      out.insert("skip", Tensor(in, 1).mul(Tensor(in, 3).unsqueeze(-1)).sum(1, true).expand_as(Tensor(in, 1)));
      return Value(out);
    };
  });
  add("mix", [=](LayerBuilder& builder) -> Layer {
    builder.Declare(square("unused"));
    return [=, &weight = builder.Declare(square("mix")), &bias = builder.Declare({"bias", {kWidth}, Normal(1)})](
               const Value& in, LayerContext& context) {
      const auto dict = in.to<c10::Dict<std::string, at::Tensor>>();
      return Value(linear(context, dict.at("x"), weight, &bias).relu_().add(dict.at("skip").tanh()));
    };
  });
  add("head", [=](LayerBuilder& builder) -> Layer {
    return [=, &weight = builder.Declare(table)](const Value& in, LayerContext& context) {
      return Value(linear(context, in.toTensor(), weight));
    };
  });
  return model;
}

}  // namespace

Model AwkwardModel(double dropout) { return MakeModel(dropout, /*plain=*/false); }

Batch AwkwardBatch(int microbatches, int seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  Batch batch;
  for (int i = 0; i < microbatches; ++i) {
    const std::vector<int64_t> shape = {1 + (i + seed) % 3, 3 + (5 * i + seed) % 8};
    const at::Tensor targets = at::randint(kVocabulary, shape, generator, at::kLong);
    batch.push_back({at::randint(kVocabulary, shape, generator, at::kLong),
                     targets.masked_fill(targets.lt(i == 1 ? kVocabulary : 2), -100)});
  }
  return batch;
}

absl::Status RunStep(Pipeline& pipeline, const Batch& batch) {
  const absl::Status status = pipeline.ForwardBackward(batch);
  return status.ok() ? pipeline.Step().status() : status;
}

Reference PlainAutograd(const std::vector<Batch>& batches, uint64_t seed) {
  const Model model = MakeModel(0, /*plain=*/true);
  std::deque<Parameter> parameters;
  std::vector<Layer> layers;
  for (const LayerSpec& spec : model.layers) {
    LayerBuilder builder(0, at::kCPU, parameters);
    layers.push_back(spec.build(builder));
  }
  std::map<std::string, at::Tensor> leaves;
  for (Parameter& parameter : parameters) {
    const ParameterSpec& spec = parameter.spec;
    parameter.value =
        leaves.try_emplace(spec.name, parameter.InitialValue(seed).requires_grad_(spec.trainable)).first->second;
  }
  WeightGradientQueue unused;
  LayerContext context{unused};
  at::Tensor sum;
  double weight = 0;
  for (const Batch& batch : batches) {
    for (const Microbatch& data : batch) {
      Value value = data.input;
      for (const Layer& layer : layers) value = layer(value, context);
      const LossTerms terms = model.loss(value, data.target, context);
      sum = sum.defined() ? sum.add(terms.sum) : terms.sum;
      weight += terms.weight.item<double>();
    }
  }
  const at::Tensor loss = sum.div(weight);
  loss.backward();
  Reference reference{loss.item<double>()};
  for (const auto& [name, leaf] : leaves) {
    if (leaf.requires_grad()) reference.gradients[name] = leaf.grad().defined() ? leaf.grad() : leaf.detach().mul(0);
  }
  return reference;
}

}  // namespace sluice
