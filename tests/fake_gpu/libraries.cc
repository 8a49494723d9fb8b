// The doubles of cuBLAS, the grouped matmul, flash attention and cuDNN's attention, as LibTorch calls them. None has a
// CPU kernel of the same kind.
#include <cmath>
#include <optional>
#include <tuple>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/Context.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/rand.h"
#include "ATen/ops/randint.h"
#include "sluice/tests/fake_gpu/launch.h"
#include "torch/library.h"

namespace sluice::fake_gpu {
namespace {

// cuBLAS: sums in fp32 or wider, rounded once.
at::Tensor& AddmmAs(const at::Tensor& base, const at::Tensor& a, const at::Tensor& b, at::ScalarType dtype,
                    const at::Scalar& beta, const at::Scalar& alpha, at::Tensor& out) {
  TORCH_CHECK(a.scalar_type() == b.scalar_type() && out.scalar_type() == dtype && base.scalar_type() == dtype &&
                  (dtype == a.scalar_type() || (dtype == at::kFloat && at::isReducedFloatingType(a.scalar_type()))),
              "addmm does not take these dtypes");
  TORCH_CHECK(a.scalar_type() != at::kBFloat16 || dtype != at::kFloat || controls().generation >= 8,
              "a bf16 matmul with an fp32 result needs compute capability 8.0");
  TORCH_CHECK(!a.is_cpu() && !b.is_cpu() && !base.is_cpu(),
              "addmm has an argument on the CPU and others on the device");
  static const auto* const kWorkspace =
      new at::Tensor(at::empty({controls().workspace_bytes}, out.options().dtype(at::kByte)));
  static_cast<void>(kWorkspace);
  Launch launch("matmul", a.numel() * b.size(1));
  const auto wide = [&](const at::Tensor& tensor) {
    return launch.OnHost(tensor, /*writes=*/false).to(c10::promoteTypes(dtype, at::kFloat));
  };
  launch.OnHost(out, /*writes=*/true).copy_(wide(base).addmm(wide(a), wide(b), beta, alpha));
  return out;
}

at::Tensor& Addmm(const at::Tensor& base, const at::Tensor& a, const at::Tensor& b, const at::Scalar& beta,
                  const at::Scalar& alpha, at::Tensor& out) {
  return AddmmAs(base, a, b, a.scalar_type(), beta, alpha, out);
}

// The grouped matmul of a matrix and a stack of them, whose groups of rows end at `ends`.
at::Tensor GroupedMatmul(const at::Tensor& rows, const at::Tensor& matrices, const std::optional<at::Tensor>& ends,
                         const std::optional<at::Tensor>& bias, std::optional<at::ScalarType> dtype) {
  TORCH_CHECK((controls().generation == 9 || controls().generation == 10) && rows.scalar_type() == at::kBFloat16 &&
                  matrices.scalar_type() == at::kBFloat16 && !bias && !dtype,
              "this grouped matmul would loop and wait for the device");
  TORCH_CHECK(ends && ends->scalar_type() == at::kInt && !ends->is_cpu() && ends->numel() == matrices.size(0),
              "the offsets must be int32 on the device");
  for (const at::Tensor& operand : {rows, matrices}) {
    TORCH_CHECK(std::max(operand.stride(-1), operand.stride(-2)) % 8 == 0 &&
                    reinterpret_cast<uintptr_t>(operand.const_data_ptr()) % 16 == 0,
                "the grouped matmul does not take that layout");
  }
  Launch launch("grouped matmul", rows.numel() * matrices.size(2));
  const at::Tensor left = launch.OnHost(rows, /*writes=*/false).to(at::kFloat);
  const at::Tensor right = launch.OnHost(matrices, /*writes=*/false).to(at::kFloat);
  std::vector<at::Tensor> groups =
      left.tensor_split(launch.OnHost(*ends, /*writes=*/false).slice(0, 0, -1).to(at::kLong));
  for (int64_t i = 0; i < std::ssize(groups); ++i) groups[i] = groups[i].mm(right[i]);
  return launch.ToDevice(at::cat(groups).to(at::kBFloat16));
}

// Flash attention's arithmetic, in fp32 on [batch, heads, length, head_dim], and what it refuses.
class Flash {
 public:
  Flash(Launch& launch, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
        const at::Tensor& offsets, int64_t longest, std::optional<double> scale, std::optional<int64_t> window_left)
      : launch_(launch),
        packed_(offsets.defined()),
        dtype_(query.scalar_type()),
        group_(query.size(-2) / key.size(-2)),
        scale_(scale.value_or(1 / std::sqrt(query.size(-1)))) {
    TORCH_CHECK(controls().generation >= 8, "FlashAttention only supports Ampere GPUs or newer");
    TORCH_CHECK(query.size(-1) % 8 == 0 && query.size(-1) <= 256, "FlashAttention does not take that head size");
    queries_ = Read(query);
    keys_ = Read(key).repeat_interleave(group_, 1);
    values_ = Read(value).repeat_interleave(group_, 1);
    const at::Tensor places = at::arange(queries_.size(2));
    const at::Tensor distances = places.unsqueeze(1).sub(places);
    at::Tensor hidden = distances.lt(0).logical_or(distances.gt(window_left.value_or(INT32_MAX)));
    if (packed_) {
      TORCH_CHECK(offsets.scalar_type() == at::kInt && !offsets.is_cpu(), "the offsets must be int32 on the device");
      const at::Tensor starts = launch.OnHost(offsets, /*writes=*/false);
      TORCH_CHECK(starts.diff().max().item<int64_t>() <= longest, "a sequence is longer than max_q");
      const at::Tensor documents = places.unsqueeze(1).ge(starts).sum(1);
      hidden = hidden.logical_or(documents.unsqueeze(1).ne(documents));
    }
    scores_ = queries_.matmul(keys_.mT()).mul(scale_).masked_fill(hidden, -INFINITY);
  }

  // The output and the log-sum-exp.
  std::pair<at::Tensor, at::Tensor> Forward(double dropout, const at::Tensor& seed) {
    return {Write(Rounded(scores_.softmax(-1).mul(Mask(dropout, seed))).matmul(values_)),
            launch_.ToDevice(scores_.logsumexp(-1))};
  }

  // Like the real one, it trusts the output and the log-sum-exp that it is given.
  std::tuple<at::Tensor, at::Tensor, at::Tensor> Backward(const at::Tensor& gradient, const at::Tensor& output,
                                                          const at::Tensor& log_sums, double dropout,
                                                          const at::Tensor& seed) {
    const at::Tensor outer = Read(gradient);
    const at::Tensor mask = Mask(dropout, seed);
    const at::Tensor weights = scores_.sub(launch_.OnHost(log_sums, /*writes=*/false).unsqueeze(-1)).exp();
    const at::Tensor of_scores =
        Rounded(
            outer.matmul(values_.mT()).mul(mask).sub(outer.mul(Read(output)).sum(-1, /*keepdim=*/true)).mul(weights))
            .mul(scale_);
    const auto over_groups = [&](const at::Tensor& heads) {
      return Write(Rounded(heads).unflatten(1, {-1, group_}).sum(2));
    };
    return {Write(of_scores.matmul(keys_)), over_groups(of_scores.mT().matmul(queries_)),
            over_groups(Rounded(weights.mul(mask)).mT().matmul(outer))};
  }

 private:
  // The real one rounds the factors of its matmuls, and each head's gradient before it adds up a group.
  at::Tensor Rounded(const at::Tensor& numbers) const { return numbers.to(dtype_).to(at::kFloat); }

  at::Tensor Read(const at::Tensor& tensor) {
    TORCH_CHECK(at::isReducedFloatingType(dtype_) && tensor.scalar_type() == dtype_,
                "FlashAttention only supports fp16 and bf16");
    TORCH_CHECK(tensor.dim() == (packed_ ? 3 : 4) && tensor.stride(-1) == 1 && tensor.stride(-3) % 8 == 0 &&
                    reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0,
                "FlashAttention does not take that layout");
    const at::Tensor numbers = launch_.OnHost(tensor, /*writes=*/false).to(at::kFloat);
    return (packed_ ? numbers.unsqueeze(0) : numbers).transpose(1, 2);
  }

  at::Tensor Write(const at::Tensor& heads) {
    const at::Tensor tensor = heads.transpose(1, 2).to(dtype_).clone(at::MemoryFormat::Contiguous);
    return launch_.ToDevice(packed_ ? tensor[0] : tensor);
  }

  at::Tensor Mask(double dropout, const at::Tensor& seed) {
    const at::Generator generator =
        at::detail::createCPUGenerator(launch_.OnHost(seed, /*writes=*/false)[0].item<int64_t>());
    return at::rand(scores_.sizes(), generator).ge(dropout).div(1 - dropout);
  }

  Launch& launch_;
  const bool packed_;
  const at::ScalarType dtype_;
  const int64_t group_;
  const double scale_;
  at::Tensor queries_;
  at::Tensor keys_;
  at::Tensor values_;
  at::Tensor scores_;
};

// Boxed, since LibTorch's releases add arguments at its end.
void FlashForward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::IValue> given = torch::jit::pop(*stack, op.schema().arguments().size());
  TORCH_CHECK(given[8].toBool(), "the double implements only causal attention");
  Launch launch("flash attention");
  Flash flash(launch, given[0].toTensor(), given[1].toTensor(), given[2].toTensor(),
              given[3].toOptional<at::Tensor>().value_or(at::Tensor()), given[5].toInt(),
              given[10].toOptional<double>(), given[11].toOptional<int64_t>());
  const double dropout = given[7].toDouble();
  const at::Generator generator =
      dropout > 0 ? at::globalContext().defaultGenerator(launch.device()) : at::detail::createCPUGenerator();
  const at::Tensor seed = launch.ToDevice(at::randint(INT32_MAX, {2}, generator, at::kLong));
  const auto [output, log_sums] = flash.Forward(dropout, seed);
  torch::jit::push(*stack, output, log_sums, seed, seed.new_empty({}), output.new_empty({0}));
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> FlashBackward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& output, const at::Tensor& log_sums, const at::Tensor& offsets, const at::Tensor& /*key_offsets*/,
    int64_t longest, int64_t /*longest_key*/, double dropout, bool /*is_causal*/, const at::Tensor& seed,
    const at::Tensor& /*unused*/, std::optional<double> scale, std::optional<int64_t> window_left,
    std::optional<int64_t> /*window_right*/) {
  // The real one launches three kernels, and two more to add up the gradients of grouped keys and values.
  for (int extra = query.size(-2) == key.size(-2) ? 2 : 4; extra > 0; --extra)
    NoteLaunch({"flash attention's backward"});
  Launch launch("flash attention's backward");
  return Flash(launch, query, key, value, offsets, longest, scale, window_left)
      .Backward(gradient, output, log_sums, dropout, seed);
}

// cuDNN's attention has flash attention's arithmetic, on [batch, heads, length, head_dim].
Flash Cudnn(Launch& launch, at::TensorList qkv, double dropout, bool is_causal, std::optional<double> scale) {
  TORCH_CHECK(is_causal && dropout == 0, "the double implements only causal attention without dropout");
  TORCH_CHECK(!at::globalContext().deterministicAlgorithms(), "cuDNN's attention is not deterministic");
  return {launch, qkv[0].transpose(1, 2), qkv[1].transpose(1, 2), qkv[2].transpose(1, 2), {}, 0, scale, std::nullopt};
}

void CudnnForward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::IValue> given = torch::jit::pop(*stack, op.schema().arguments().size());
  Launch launch("cuDNN attention");
  Flash cudnn = Cudnn(launch, {given[0].toTensor(), given[1].toTensor(), given[2].toTensor()}, given[5].toDouble(),
                      given[6].toBool(), given[8].toOptional<double>());
  const at::Tensor seed = launch.ToDevice(at::arange(1, at::kLong));
  const auto [output, log_sums] = cudnn.Forward(/*dropout=*/0, seed);
  const at::Tensor none;
  torch::jit::push(*stack, output.transpose(1, 2), given[4].toBool() ? log_sums.unsqueeze(3) : none, none, none,
                   output.size(1), output.size(1), seed, seed, none);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> CudnnBackward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& output, const at::Tensor& log_sums, const at::Tensor& seed, const at::Tensor& /*offset*/,
    const at::Tensor& /*bias*/, const at::Tensor& /*offsets*/, const at::Tensor& /*key_offsets*/, int64_t /*longest*/,
    int64_t /*longest_key*/, double dropout, bool is_causal, std::optional<double> scale) {
  TORCH_CHECK(gradient.strides() == output.strides(), "cuDNN needs the output and its gradient to lie alike");
  Launch launch("cuDNN attention's backward");
  const auto [queries, keys, values] =
      Cudnn(launch, {query, key, value}, dropout, is_causal, scale)
          .Backward(gradient.transpose(1, 2), output.transpose(1, 2), log_sums.squeeze(3), dropout, seed);
  return {queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)};
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("addmm.out", Addmm);
  library.impl("addmm.dtype_out", AddmmAs);
  library.impl("_grouped_mm", GroupedMatmul);
  library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<&FlashForward>());
  library.impl("_flash_attention_backward", FlashBackward);
  library.impl("_scaled_dot_product_cudnn_attention", torch::CppFunction::makeFromBoxedFunction<&CudnnForward>());
  library.impl("_scaled_dot_product_cudnn_attention_backward", CudnnBackward);
}

}  // namespace
}  // namespace sluice::fake_gpu
