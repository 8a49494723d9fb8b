// A back end from outside the library. It carries CPU tensors as letters through a Mailbox, which is slow and short.
// One for oneCCL or BKCL has the same shape, with that library's calls in Exchange() and RunNative().
//
// Linking this file registers it. //examples:custom_transport_test runs the conformance suite over it.
#include <cstring>

#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/comm/message_header.h"
#include "sluice/comm/transports.h"
#include "sluice/rpc/mailbox.h"

namespace {

class LetterCommunicator final : public sluice::Communicator {
 public:
  LetterCommunicator(sluice::Session& session, sluice::Membership membership, std::shared_ptr<sluice::Mailbox> mailbox)
      : Communicator(session, at::kCPU, std::move(membership)), mailbox_(std::move(mailbox)) {}

  absl::StatusOr<std::unique_ptr<Communicator>> Split(sluice::Membership membership) override {
    return std::make_unique<LetterCommunicator>(session(), std::move(membership), mailbox_);
  }

  absl::Status Connect(std::span<const int>) override { return absl::OkStatus(); }

  absl::Status Send(int peer, sluice::Message message) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    SLUICE_ASSIGN_OR_RETURN(std::string header, PackMessage(message, device()));
    SLUICE_RETURN_IF_ERROR(mailbox_->Post(GlobalRank(peer), messages_, std::move(header)));
    for (const at::Tensor& tensor : message.tensors) SLUICE_RETURN_IF_ERROR(Write(peer, messages_, tensor));
    return absl::OkStatus();
  }

  // A letter is a copy, so there is nothing to wait for.
  absl::Status Flush() override { return session().status(); }

  absl::StatusOr<sluice::PendingMessage> Receive(int peer) override {
    SLUICE_RETURN_IF_ERROR(CheckPeer(*this, peer));
    SLUICE_ASSIGN_OR_RETURN(const std::string header, mailbox_->Take(GlobalRank(peer), messages_));
    SLUICE_ASSIGN_OR_RETURN(sluice::UnpackedMessage unpacked, sluice::UnpackMessage(header, device()));
    for (const at::Tensor& tensor : unpacked.to_fill) SLUICE_RETURN_IF_ERROR(Read(peer, messages_, tensor));
    return [message = std::move(unpacked.message)] { return message; };
  }

  absl::Status Exchange(std::span<const sluice::Transfer> sends, std::span<const sluice::Transfer> receives) override {
    for (const auto& [peer, tensor] : sends) SLUICE_RETURN_IF_ERROR(Write(peer, exchanges_, tensor));
    for (const auto& [peer, tensor] : receives) SLUICE_RETURN_IF_ERROR(Read(peer, exchanges_, tensor));
    return absl::OkStatus();
  }

  absl::Status Synchronize() override { return session().status(); }

 private:
  absl::Status Write(int peer, uint64_t channel, const at::Tensor& tensor) {
    return mailbox_->Post(GlobalRank(peer), channel,
                          {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  }

  absl::Status Read(int peer, uint64_t channel, const at::Tensor& tensor) {
    SLUICE_ASSIGN_OR_RETURN(const std::string letter, mailbox_->Take(GlobalRank(peer), channel));
    if (letter.size() != tensor.nbytes()) return absl::DataLossError("a letter has the wrong size");
    std::memcpy(tensor.mutable_data_ptr(), letter.data(), letter.size());
    return absl::OkStatus();
  }

  const std::shared_ptr<sluice::Mailbox> mailbox_;
  const uint64_t messages_ = sluice::HashText(membership().id, "messages");
  const uint64_t exchanges_ = sluice::HashText(membership().id, "exchanges");
};

absl::StatusOr<std::unique_ptr<sluice::Communicator>> Open(sluice::Session& session, at::Device) {
  SLUICE_ASSIGN_OR_RETURN(std::shared_ptr<sluice::Mailbox> mailbox, sluice::Mailbox::Open(session));
  return std::make_unique<LetterCommunicator>(session, sluice::Membership::World(session), std::move(mailbox));
}

[[maybe_unused]] const bool kRegistered = (sluice::RegisterTransport(at::kCPU, Open), true);

}  // namespace
