#include "sluice/comm/collectives/group.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/composed.h"
#include "sluice/comm/collectives/profile.h"
#include "sluice/comm/transports.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/nvtx_range.h"

namespace sluice {
namespace {

using Kind = Collective::Kind;

bool IsPlain(const at::Tensor& tensor) { return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(); }

at::Tensor Plain(const at::Tensor& tensor) {
  return IsPlain(tensor) ? tensor : tensor.resolve_conj().resolve_neg().contiguous();
}

}  // namespace

Group::Group(std::unique_ptr<Communicator> communicator, GroupOptions options)
    : communicator_(std::move(communicator)), options_(std::move(options)) {}

Group::~Group() {
  if (!last_started_) return;
  const Session::Interruption waiting(communicator_->session(), "its last collectives");
  last_started_().IgnoreError();
}

absl::StatusOr<std::unique_ptr<Group>> Group::Open(Session& session, at::Device device, GroupOptions options) {
  const Session::Interruption waiting(session, "the other ranks");
  SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator, CatchExceptions([&] {
                            return (options.transport ? options.transport : OpenCommunicator)(session, device);
                          }));
  return std::unique_ptr<Group>(new Group(std::move(communicator), std::move(options)));
}

absl::StatusOr<std::unique_ptr<Group>> Group::Subgroup(const std::vector<int>& ranks) {
  const std::set<int> distinct(ranks.begin(), ranks.end());
  const std::string list = absl::StrCat("{", absl::StrJoin(ranks, ","), "}");
  if (distinct.size() != ranks.size() || !distinct.contains(rank()) || *distinct.begin() < 0 ||
      *distinct.rbegin() >= size()) {
    return absl::FailedPreconditionError(absl::StrCat("a subgroup lists distinct ranks below ", size(), ", this one (",
                                                      rank(), ") among them, not ", list));
  }
  Membership membership{.rank = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin()),
                        .id = HashNumber(HashText(communicator_->membership().id, list), subgroups_[ranks]++)};
  for (const int member : ranks) membership.ranks.push_back(communicator_->GlobalRank(member));
  const Session::Interruption waiting(communicator_->session(), "the group " + list);
  SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator,
                          CatchExceptions([&] { return communicator_->Split(std::move(membership)); }));
  return std::unique_ptr<Group>(new Group(std::move(communicator), options_));
}

absl::Status Group::Run(const Collective& operation) {
  SLUICE_RETURN_IF_ERROR(CatchExceptions([&] { return operation.Check(rank(), size(), device()); }));
  const Session::Interruption waiting(communicator_->session(), "the " + operation.Name());
  // A started operation's error is reported to whoever calls its Work, so it is ignored here.
  if (last_started_) std::exchange(last_started_, nullptr)().IgnoreError();
  SLUICE_RETURN_IF_ERROR(Execute(operation));
  return operation.kind == Kind::kBarrier ? communicator_->Synchronize() : absl::OkStatus();
}

absl::StatusOr<Work> Group::Start(Collective operation) {
  return CatchExceptions([&]() -> absl::StatusOr<Work> {
    SLUICE_RETURN_IF_ERROR(operation.Check(rank(), size(), device()));
    if (side_ == nullptr) side_ = SideQueue::Make(device());
    std::vector<at::Tensor> tensors = operation.inputs;
    tensors.insert(tensors.end(), operation.outputs.begin(), operation.outputs.end());
    const std::string what = "the " + operation.Name();
    const bool barrier = operation.kind == Kind::kBarrier;
    const Session::Interruption issuing(communicator_->session(), what);
    last_started_ = side_->Submit([this, operation = std::move(operation)] { return Execute(operation); }, tensors);
    return [this, work = last_started_, what, barrier] {
      const Session::Interruption waiting(communicator_->session(), what);
      SLUICE_RETURN_IF_ERROR(work());
      return barrier ? communicator_->Synchronize() : absl::OkStatus();
    };
  });
}

absl::Status Group::Execute(const Collective& operation) {
  return CatchExceptions([&] {
    const NvtxRange range(operation.Name());
    const c10::DeviceGuard on(device());
    const c10::NoGradGuard no_graph;
    const auto run = [&] { return Dispatch(operation); };
    return options_.profile == nullptr ? run() : options_.profile->Measure(operation, size(), device(), run);
  });
}

absl::Status Group::Dispatch(const Collective& operation) {
  if (options_.check || device().is_cpu()) SLUICE_RETURN_IF_ERROR(CheckAgreement(*communicator_, operation));
  Collective plain = operation;
  for (at::Tensor& tensor : plain.inputs) tensor = Plain(tensor);
  for (at::Tensor& tensor : plain.outputs) tensor = Plain(tensor);

  const bool sums = (operation.kind == Kind::kAllReduce || operation.kind == Kind::kReduceScatter) &&
                    (operation.reduction == Reduction::kSum || operation.reduction == Reduction::kMean);
  // A sum of integers is the same in any order.
  const bool keeps_order =
      options_.deterministic && sums && !at::isIntegralType(plain.inputs[0].scalar_type(), /*includeBool=*/true);
  SLUICE_ASSIGN_OR_RETURN(const bool done, keeps_order ? false : communicator_->RunNative(plain));
  if (!done) SLUICE_RETURN_IF_ERROR(RunComposed(*communicator_, plain));

  for (size_t i = 0; i < plain.outputs.size(); ++i) {
    if (!plain.outputs[i].is_same(operation.outputs[i])) operation.outputs[i].copy_(plain.outputs[i]);
  }
  return absl::OkStatus();
}

}  // namespace sluice
