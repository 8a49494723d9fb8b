#include "sluice/comm/join.h"

#include "sluice/base/status.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/runtime/exceptions.h"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

namespace sluice {
namespace {

class TorchrunStore final : public NoticeBoard {
 public:
  TorchrunStore(const Address& address, std::string key, absl::Duration timeout)
      : key_(std::move(key)),
        store_(address.host, {.port = static_cast<uint16_t>(address.port),
                              .isServer = false,
                              .waitWorkers = false,
                              .timeout = absl::ToChronoMilliseconds(timeout)}) {}

  absl::Status Post(const std::string& notice) override {
    return CatchExceptions([&] {
      store_.set(key_, std::vector<uint8_t>(notice.begin(), notice.end()));
      return absl::OkStatus();
    });
  }

  absl::StatusOr<std::string> Read() override {
    return CatchExceptions([&]() -> absl::StatusOr<std::string> {
      if (!store_.check({key_}))
        return absl::UnavailableError("rank 0 has not yet published its address in torchrun's store");
      const std::vector<uint8_t> bytes = store_.get(key_);
      return std::string(bytes.begin(), bytes.end());
    });
  }

 private:
  const std::string key_;
  c10d::TCPStore store_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Session>> JoinJob(SessionOptions options) {
  if (const std::optional<Launch::Store>& store = options.launch.store) {
    SLUICE_ASSIGN_OR_RETURN(const Address address, Address::Parse(store->address));
    const absl::Status connected = CatchExceptions([&] {
      options.board = std::make_shared<TorchrunStore>(address, store->key, options.timeouts.rendezvous);
      return absl::OkStatus();
    });
    SLUICE_RETURN_IF_ERROR(WithContext(connected, "cannot reach torchrun's store at " + store->address));
  }
  return Session::Join(std::move(options));
}

absl::StatusOr<std::unique_ptr<Session>> JoinJob() {
  SLUICE_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch());
  return JoinJob({.launch = launch, .folder = "."});
}

}  // namespace sluice
