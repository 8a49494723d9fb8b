#include "sluice/comm/ucx/ucx_communicator.h"

#include <array>

#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/comm/message_header.h"
#include "sluice/comm/ucx/hub.h"

namespace sluice {
namespace {

class UcxCommunicator final : public Communicator {
 public:
  UcxCommunicator(Session& session, Membership membership, std::shared_ptr<UcxHub> hub)
      : Communicator(session, at::kCPU, std::move(membership)), hub_(std::move(hub)), counts_(size()) {}

  absl::StatusOr<std::unique_ptr<Communicator>> Split(Membership membership) override {
    return std::make_unique<UcxCommunicator>(session(), std::move(membership), hub_);
  }

  absl::Status Connect(std::span<const int> peers) override {
    for (const int peer : peers) {
      SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
      SLUICE_RETURN_IF_ERROR(hub_->Connect(GlobalRank(peer)));
    }
    return absl::OkStatus();
  }

  absl::Status Send(int peer, Message message) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    SLUICE_ASSIGN_OR_RETURN(std::string header, PackMessage(message, device()));
    return hub_->Post(GlobalRank(peer), NextTag(kMessages, rank(), peer), std::move(header), message.tensors, sends_);
  }

  absl::Status Flush() override { return hub_->AwaitZero(sends_); }

  absl::StatusOr<PendingMessage> Receive(int peer) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    return [this, tag = NextTag(kMessages, peer, rank())] { return hub_->Collect(tag); };
  }

  absl::Status Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    std::vector<UcxHub::TaggedTransfer> out;
    std::vector<UcxHub::TaggedTransfer> in;
    for (const auto& [peer, tensor] : sends)
      out.push_back({GlobalRank(peer), NextTag(kExchanges, rank(), peer), tensor});
    for (const auto& [peer, tensor] : receives)
      in.push_back({GlobalRank(peer), NextTag(kExchanges, peer, rank()), tensor});
    return hub_->Exchange(out, in);
  }

  absl::Status Synchronize() override { return session().status(); }

 private:
  enum Lane : uint8_t { kMessages, kExchanges };

  // Returns the tag of the next transfer between two ranks. Both ends derive it from matching counters, which provides
  // the ordering that UcxHub lacks.
  uint64_t NextTag(Lane lane, int sender, int receiver) {
    uint64_t& count = sender == rank() ? counts_[receiver][lane].sent : counts_[sender][lane].received;
    return HashNumber(HashNumber(HashNumber(membership().id, lane), sender), count++);
  }

  struct Counts {
    uint64_t sent = 0;
    uint64_t received = 0;
  };

  const std::shared_ptr<UcxHub> hub_;
  // The numbers of transfers so far, indexed by peer and Lane.
  std::vector<std::array<Counts, 2>> counts_;
  const std::shared_ptr<int> sends_ = std::make_shared<int>();
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> OpenUcxCommunicator(Session& session, at::Device device) {
  if (!device.is_cpu()) return absl::FailedPreconditionError("UCX carries CPU tensors only");
  SLUICE_ASSIGN_OR_RETURN(std::shared_ptr<UcxHub> hub, UcxHub::Open(session));
  return std::make_unique<UcxCommunicator>(session, Membership::World(session), std::move(hub));
}

}  // namespace sluice
