#include "sluice/comm/collectives/composed.h"

#include <algorithm>
#include <cstring>

#include "ATen/ops/add.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/maximum.h"
#include "ATen/ops/minimum.h"
#include "absl/strings/str_cat.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

using Kind = Collective::Kind;
// One tensor for each rank. An undefined or empty tensor is neither sent nor received.
using Parts = std::vector<at::Tensor>;

// An all-reduce that sends at most this many bytes from each rank is faster in one round, in which every rank reduces
// the whole tensor, than as a reduce-scatter and an all-gather.
constexpr size_t kOneRoundBytes = 64 << 10;
constexpr int64_t kSignatureBytes = 384;

absl::Status ExchangeParts(Communicator& communicator, const Parts& out, const Parts& in) {
  const auto transfers = [&](const Parts& parts) {
    std::vector<Transfer> list;
    // Each rank starts with a different peer, so that they do not all send to the same one first.
    for (int step = 1; step < std::ssize(parts); ++step) {
      const int peer = (communicator.rank() + step) % communicator.size();
      if (parts[peer].defined() && parts[peer].numel() > 0) list.push_back({peer, parts[peer]});
    }
    return list;
  };
  return communicator.Exchange(transfers(out), transfers(in));
}

Parts Only(const Communicator& communicator, int peer, const at::Tensor& tensor) {
  Parts parts(communicator.size());
  parts[peer] = tensor;
  return parts;
}

Parts FlatParts(const std::vector<at::Tensor>& tensors, int ranks) {
  Parts parts = PartsOf(tensors, ranks);
  for (at::Tensor& part : parts) part = part.flatten();
  return parts;
}

absl::Status AllToAll(Communicator& communicator, const Parts& out, const Parts& in) {
  const at::Tensor& from = out[communicator.rank()];
  const at::Tensor& to = in[communicator.rank()];
  if (from.const_data_ptr() != to.const_data_ptr()) to.copy_(from.view(to.sizes()));
  return ExchangeParts(communicator, out, in);
}

// Reduces `terms` in order into `result`, which may alias one of them.
void Reduce(const Parts& terms, Reduction reduction, const at::Tensor& result) {
  const at::ScalarType dtype = result.scalar_type();
  const bool integer_mean = reduction == Reduction::kMean && at::isIntegralType(dtype, /*includeBool=*/false);
  const at::ScalarType acc_dtype = integer_mean ? at::kLong : at::isReducedFloatingType(dtype) ? at::kFloat : dtype;
  // Two terms are rounded once either way, so they can be reduced straight into `result`, with no accumulator.
  const bool direct = terms.size() == 2 && (acc_dtype == dtype || reduction != Reduction::kMean);
  at::Tensor total = direct ? result : terms[0].to(acc_dtype, /*non_blocking=*/false, /*copy=*/true);
  for (size_t i = 1; i < terms.size(); ++i) {
    const at::Tensor& so_far = direct ? terms[0] : total;
    if (reduction == Reduction::kMin) {
      at::minimum_out(total, so_far, terms[i]);
    } else if (reduction == Reduction::kMax) {
      at::maximum_out(total, so_far, terms[i]);
    } else {
      at::add_out(total, so_far, terms[i]);
    }
  }
  if (reduction == Reduction::kMean)
    total.div_(std::ssize(terms), integer_mean ? std::optional<std::string_view>("trunc") : std::nullopt);
  if (!direct) result.copy_(total);
}

// Sends each rank its shard of `out`, and reduces the shards meant for this rank into `result`.
absl::Status ReduceParts(Communicator& communicator, const Parts& out, Reduction reduction, const at::Tensor& result) {
  Parts terms(communicator.size());
  for (int peer = 0; peer < communicator.size(); ++peer) {
    terms[peer] = peer == communicator.rank() ? out[peer] : at::empty(result.sizes(), result.options());
  }
  SLUICE_RETURN_IF_ERROR(ExchangeParts(communicator, out, terms));
  Reduce(terms, reduction, result);
  return absl::OkStatus();
}

// Splits `length` elements into chunks, and calls `body` with the start and end of each. Chunking bounds the memory for
// received data, and on the CPU keeps that data in the cache.
template <typename Body>
absl::Status InChunks(const Communicator& communicator, const at::Tensor& like, int64_t length, const Body& body) {
  const int64_t chunk = (communicator.device().is_cpu() ? 1 << 20 : 1 << 24) / like.element_size();
  for (int64_t start = 0; start < length; start += chunk) SLUICE_RETURN_IF_ERROR(body(start, start + chunk));
  return absl::OkStatus();
}

Parts Slices(Parts parts, int64_t start, int64_t end) {
  for (at::Tensor& part : parts) part = part.slice(0, start, end);
  return parts;
}

absl::Status RunReduceScatter(Communicator& communicator, const Collective& operation) {
  const Parts parts = FlatParts(operation.inputs, communicator.size());
  const at::Tensor result = operation.outputs[0].flatten();
  const int64_t longest = std::ranges::max(parts, {}, &at::Tensor::numel).numel();
  return InChunks(communicator, result, longest, [&](int64_t start, int64_t end) {
    return ReduceParts(communicator, Slices(parts, start, end), operation.reduction, result.slice(0, start, end));
  });
}

absl::Status RunAllReduce(Communicator& communicator, const Collective& operation) {
  const int ranks = communicator.size();
  const at::Tensor input = operation.inputs[0].flatten();
  const at::Tensor output = operation.outputs[0].flatten();
  if (input.nbytes() * (ranks - 1) <= kOneRoundBytes)
    return ReduceParts(communicator, Parts(ranks, input), operation.reduction, output);
  const Parts inputs = input.tensor_split(ranks);
  const Parts outputs = output.tensor_split(ranks);
  return InChunks(communicator, input, inputs[0].numel(), [&](int64_t start, int64_t end) {
    const Parts results = Slices(outputs, start, end);
    const at::Tensor& own = results[communicator.rank()];
    SLUICE_RETURN_IF_ERROR(ReduceParts(communicator, Slices(inputs, start, end), operation.reduction, own));
    return ExchangeParts(communicator, Parts(ranks, own), results);
  });
}

// Broadcasts along a binomial tree: in each round, every rank that has the tensor passes it on.
absl::Status RunBroadcast(Communicator& communicator, const at::Tensor& tensor, int root) {
  const int ranks = communicator.size();
  const int place = (communicator.rank() - root + ranks) % ranks;
  for (int reach = 1; reach < ranks; reach *= 2) {
    const bool sends = place < reach;
    if (sends ? place + reach >= ranks : place >= 2 * reach) continue;
    const Parts parts = Only(communicator, (communicator.rank() + (sends ? reach : ranks - reach)) % ranks, tensor);
    SLUICE_RETURN_IF_ERROR(sends ? ExchangeParts(communicator, parts, {}) : ExchangeParts(communicator, {}, parts));
  }
  return absl::OkStatus();
}

// Pads or truncates a signature to a fixed length, so that the ranks can exchange signatures even if their operations
// differ.
std::string ToFixedLength(std::string signature) {
  if (signature.size() > kSignatureBytes) {
    const std::string tail = absl::StrCat("... (hash ", absl::Hex(HashText(0, signature)), ")");
    signature.replace(kSignatureBytes - tail.size(), std::string::npos, tail);
  }
  signature.resize(kSignatureBytes);
  return signature;
}

}  // namespace

absl::Status RunComposed(Communicator& communicator, const Collective& operation) {
  const int ranks = communicator.size();
  switch (operation.kind) {
    case Kind::kBarrier: {
      const at::Tensor bytes = at::empty({ranks}, at::device(communicator.device()).dtype(at::kByte)).zero_();
      return ExchangeParts(communicator, Parts(ranks, bytes[communicator.rank()]), bytes.unbind());
    }
    case Kind::kBroadcast:
      return RunBroadcast(communicator, operation.outputs[0], operation.peer);
    case Kind::kAllReduce:
      return RunAllReduce(communicator, operation);
    case Kind::kAllGather:
      return AllToAll(communicator, Parts(ranks, operation.inputs[0]), PartsOf(operation.outputs, ranks));
    case Kind::kReduceScatter:
      return RunReduceScatter(communicator, operation);
    case Kind::kAllToAll:
      return AllToAll(communicator, PartsOf(operation.inputs, ranks), PartsOf(operation.outputs, ranks));
    case Kind::kSend:
      return ExchangeParts(communicator, Only(communicator, operation.peer, operation.inputs[0]), {});
    case Kind::kReceive:
      return ExchangeParts(communicator, {}, Only(communicator, operation.peer, operation.outputs[0]));
  }
  return absl::FailedPreconditionError("there is no such collective");
}

absl::Status CheckAgreement(Communicator& communicator, const Collective& operation) {
  const int ranks = communicator.size();
  const bool pair = operation.kind == Kind::kSend || operation.kind == Kind::kReceive;
  std::vector<std::string> own(ranks);
  Parts out(ranks);
  Parts in(ranks);
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == communicator.rank() || (pair && peer != operation.peer)) continue;
    own[peer] = ToFixedLength(operation.Signature(communicator.rank(), ranks, peer));
    out[peer] = at::empty({kSignatureBytes}, at::kByte);
    std::memcpy(out[peer].mutable_data_ptr(), own[peer].data(), kSignatureBytes);
    if (!communicator.device().is_cpu()) out[peer] = out[peer].to(communicator.device());
    in[peer] = at::empty({kSignatureBytes}, out[peer].options());
  }
  SLUICE_RETURN_IF_ERROR(ExchangeParts(communicator, out, in));
  SLUICE_RETURN_IF_ERROR(communicator.Synchronize());
  for (int peer = 0; peer < ranks; ++peer) {
    if (!in[peer].defined()) continue;
    const at::Tensor host = in[peer].is_cpu() ? in[peer] : in[peer].cpu();
    const std::string theirs(static_cast<const char*>(host.const_data_ptr()), kSignatureBytes);
    if (theirs == own[peer]) continue;
    return absl::FailedPreconditionError(absl::StrCat("the ranks disagree: rank ", communicator.session().rank(),
                                                      " has \"", own[peer].c_str(), "\", but rank ",
                                                      communicator.GlobalRank(peer), " has \"", theirs.c_str(), "\""));
  }
  return absl::OkStatus();
}

}  // namespace sluice
