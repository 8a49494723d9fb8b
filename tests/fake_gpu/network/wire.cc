#include "sluice/tests/fake_gpu/network/wire.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "sluice/tests/fake_gpu/control.h"

namespace sluice::fake_gpu {
namespace {

// In the abstract namespace, which leaves no file behind.
struct Endpoint {
  Endpoint(const std::string& name, int sender, int receiver) {
    absl::StrCat(name, "/", sender, "/", receiver).copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address = {.sun_family = AF_UNIX};
};

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

}  // namespace

size_t Transfer::bytes() const {
  // By ncclDataType_t.
  constexpr std::array<size_t, 10> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return count * kSizes.at(type);
}

Wire::Wire(std::string name, int rank, int ranks) : name_(std::move(name)), rank_(rank) {
  for (int sender = 0; sender < ranks; ++sender) {
    const int fd = listeners_[sender] = NewSocket();
    CHECK(bind(fd, Endpoint(name_, sender, rank).get(), sizeof(sockaddr_un)) == 0 && listen(fd, 1) == 0);
  }
}

Wire::~Wire() {
  for (const auto& [sender, fd] : listeners_) close(fd);
  for (const auto& [key, fd] : sockets_) close(fd);
}

bool Wire::AwaitReady(int fd, bool to_write) const {
  pollfd event{.fd = fd, .events = static_cast<int16_t>(to_write ? POLLOUT : POLLIN)};
  while (!aborted_) {
    if (poll(&event, 1, 10) > 0) return true;
  }
  return false;
}

int Wire::Socket(const Transfer& transfer) {
  const std::pair key(transfer.peer, transfer.sends);
  if (const std::scoped_lock lock(mutex_); sockets_.contains(key)) return sockets_[key];
  ++controls().handshakes;
  int fd = -1;
  if (transfer.sends) {
    fd = NewSocket();
    while (!aborted_ && connect(fd, Endpoint(name_, rank_, transfer.peer).get(), sizeof(sockaddr_un)) != 0)
      absl::SleepFor(absl::Milliseconds(1));
  } else if (AwaitReady(listeners_.at(transfer.peer), /*to_write=*/false)) {
    fd = accept4(listeners_.at(transfer.peer), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  }
  const std::scoped_lock lock(mutex_);
  return sockets_[key] = fd;
}

bool Wire::Move(int fd, bool sends, void* data, size_t bytes) const {
  for (char* next = static_cast<char*>(data); bytes > 0;) {
    if (!AwaitReady(fd, sends)) return false;
    const ssize_t count = sends ? send(fd, next, bytes, MSG_NOSIGNAL) : recv(fd, next, bytes, 0);
    if (count <= 0) return false;
    next += count;
    bytes -= count;
  }
  return true;
}

ncclResult_t Wire::Run(const Transfer& transfer) {
  const int fd = Socket(transfer);
  std::array<size_t, 2> own = {transfer.count, transfer.type};
  std::array<size_t, 2> theirs = {};
  if (!Move(fd, true, own.data(), sizeof(own)) || !Move(fd, false, theirs.data(), sizeof(theirs)))
    return ncclRemoteError;
  if (own != theirs) {
    Violation(absl::StrCat("a ", transfer.sends ? "send" : "receive", " of ", own[0], " elements of type ", own[1],
                           " met one of ", theirs[0], " of type ", theirs[1], " on rank ", transfer.peer));
    return ncclInvalidUsage;
  }
  char receipt = 0;
  return Move(fd, transfer.sends, transfer.buffer, transfer.bytes()) && Move(fd, !transfer.sends, &receipt, 1)
             ? ncclSuccess
             : ncclRemoteError;
}

}  // namespace sluice::fake_gpu
