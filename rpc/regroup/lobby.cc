#include "sluice/rpc/regroup/lobby.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/rpc/grpc_support.h"
#include "sluice/rpc/regroup/seating.h"

namespace sluice {

Lobby::~Lobby() {
  if (server_ != nullptr) StopServing(*server_);
}

absl::Status Lobby::Listen(Address& address, const TlsFiles& tls) {
  SLUICE_ASSIGN_OR_RETURN(server_, Serve({this}, token_, tls, address));
  return absl::OkStatus();
}

grpc::Status Lobby::Knock(grpc::ServerContext* context, const proto::Visitor* visitor, proto::Seat* seat) {
  grpc::Status admitted = CheckToken(*context, token_);
  if (admitted.ok()) *seat = Admit(*visitor);
  return admitted;
}

bool Lobby::IsPresent(const Guest& guest) const { return guest.rank >= 0 || MonotonicNow() - guest.seen < absence_; }

proto::Seat Lobby::Admit(const proto::Visitor& visitor) {
  const absl::MutexLock lock(mutex_);
  proto::Seat seat;
  const auto [entry, fresh] = guests_.try_emplace(visitor.worker());
  Guest& guest = entry->second;
  if (!fresh && guest.visitor.process() != visitor.process() && IsPresent(guest)) {
    seat.set_answer(proto::Seat::TAKEN);
  } else if (guest.rank >= 0) {
    seat.set_answer(proto::Seat::SEATED);
    seat.set_rank(guest.rank);
    seat.set_world_size(world_size_);
  } else if (world_size_ > 0 && visitor.has_fingerprint() && visitor.fingerprint() != fingerprint_) {
    // The founders' differences are left to the rendezvous, which names them.
    seat.set_answer(proto::Seat::FOREIGN);
    guests_.erase(entry);
  } else {
    guest = {visitor, MonotonicNow()};
  }
  return seat;
}

Lobby::Attendance Lobby::Count() const {
  const absl::MutexLock lock(mutex_);
  Attendance attendance;
  for (const Guest& guest : std::views::values(guests_)) {
    if (IsPresent(guest)) attendance = {attendance.present + 1, attendance.ready && guest.visitor.has_fingerprint()};
  }
  return attendance;
}

bool Lobby::SeatWorkers(int workers, int leader, int least) {
  const absl::MutexLock lock(mutex_);
  std::map<int, std::string> hosts;
  for (const auto& [worker, guest] : guests_) {
    if (worker == leader || (IsPresent(guest) && guest.visitor.has_fingerprint())) hosts[worker] = guest.visitor.host();
  }
  const size_t seats = hosts.size() / multiple_ * multiple_;
  if (seats == 0 || std::cmp_less(seats, least)) return false;
  // A worker may have come from a launch with more ranks.
  workers = std::max(workers, hosts.rbegin()->first + 1);
  for (const int worker : ChooseWorkers(std::move(hosts), workers, seats, leader)) guests_[worker].rank = world_size_++;
  fingerprint_ = guests_[leader].visitor.fingerprint();
  return true;
}

bool Lobby::CanGrow() const {
  const absl::MutexLock lock(mutex_);
  const int64_t ready = std::ranges::count_if(std::views::values(guests_), [this](const Guest& guest) {
    return IsPresent(guest) && guest.visitor.has_fingerprint();
  });
  return world_size_ > 0 && ready >= world_size_ + multiple_;
}

}  // namespace sluice
