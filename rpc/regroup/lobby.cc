#include "sluice/rpc/regroup/lobby.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/rpc/grpc_support.h"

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

bool Lobby::SeatWorkers(int leader, int least) {
  const absl::MutexLock lock(mutex_);
  std::vector<Guest*> chosen;
  for (auto& [worker, guest] : guests_) {
    if (worker == leader || (IsPresent(guest) && guest.visitor.has_fingerprint())) chosen.push_back(&guest);
  }
  const size_t size = chosen.size() / multiple_ * multiple_;
  if (size == 0 || std::cmp_less(size, least)) return false;
  // Only hosts with a seated worker serve their snapshots, so the spares come from hosts that keep one, if they can.
  for (const bool may_empty_a_host : {false, true}) {
    for (size_t i = chosen.size(); i-- > 0 && chosen.size() > size;) {
      const auto beside = [&](const Guest* other) { return other->visitor.host() == chosen[i]->visitor.host(); };
      if (chosen[i]->visitor.worker() != leader && (may_empty_a_host || std::ranges::count_if(chosen, beside) > 1))
        chosen.erase(chosen.begin() + static_cast<int64_t>(i));
    }
  }
  for (Guest* guest : chosen) guest->rank = world_size_++;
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
