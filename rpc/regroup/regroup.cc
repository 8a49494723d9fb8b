#include "sluice/rpc/regroup/regroup.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/rpc/coordinator/ticker.h"
#include "sluice/rpc/grpc_support.h"
#include "sluice/rpc/launch/job_file.h"
#include "sluice/rpc/regroup/lobby.h"

namespace sluice {
namespace {

using Claim = GenerationFolder::Claim;

constexpr absl::Duration kPause = absl::Milliseconds(25);

class SeatedPlace final : public Place {
 public:
  const Generation& generation() const override { return claim.generation; }
  int world_size() const override { return seat.world_size(); }

  void Apply(SessionOptions& options) const override {
    Launch& launch = options.launch;
    launch = {seat.rank(), seat.world_size(), seat.rank() == 0 ? JoinHostPort(host, "0") : "", launch.local_rank};
    options.token = claim.token;
    options.board = GenerationFolder(options.folder).BoardOf(claim.generation.number);
    // Every member was ready a moment ago, so one that is late is lost.
    options.timeouts.rendezvous = options.timeouts.heartbeat + ReplacementWait(options.timeouts);
  }

  bool CanGrow() const override { return lobby != nullptr && lobby->CanGrow(); }

  Claim claim;
  proto::Seat seat;
  // How the other workers reach this one.
  std::string host;
  // Only the leader has these.
  std::unique_ptr<Lobby> lobby;
  std::optional<Ticker> lease;
};

class Seeker {
 public:
  explicit Seeker(const RegroupOptions& options)
      : options_(options), session_(options.session), folder_(session_.folder), proposal_(options.proposal) {
    visitor_.set_worker(session_.launch.rank);
    visitor_.set_process(NewToken());
    visitor_.set_host(SharedMemoryDomain());
  }

  absl::StatusOr<std::unique_ptr<Place>> Run() {
    const Address given = Address::Parse(session_.launch.coordinator).value_or(Address());
    SLUICE_ASSIGN_OR_RETURN(listen_host_, ListenHost(given, session_.interface));
    host_ = given.IsLoopback() || !session_.interface.empty() ? listen_host_ : OwnHost();
    for (;; Pause()) {
      SLUICE_RETURN_IF_ERROR(CheckReadiness());
      const int64_t newest = folder_.Newest();
      // An older generation's end is that of an earlier run.
      const bool own_run = !proposal_ || newest >= proposal_->number - 1;
      if (const std::optional<absl::Status> end = own_run ? folder_.ReadEnd(newest) : std::nullopt) {
        SLUICE_RETURN_IF_ERROR(*end);
        return nullptr;
      }
      SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<SeatedPlace> place,
                              proposal_ && proposal_->number > newest ? Lead(*proposal_) : Follow(newest));
      options_.on_wait(std::exchange(spare_, false));
      if (place == nullptr) continue;
      place->host = host_;
      return place;
    }
  }

 private:
  using Attempt = absl::StatusOr<std::unique_ptr<SeatedPlace>>;

  // Time in which this worker was suspended does not count, or it would take a live leader for dead when it wakes.
  void Pause() {
    absl::SleepFor(kPause);
    const absl::Duration now = MonotonicNow();
    clock_ += std::min(now - std::exchange(paused_at_, now), session_.timeouts.heartbeat / 2);
  }

  absl::Status CheckReadiness() {
    SLUICE_ASSIGN_OR_RETURN(const std::optional<uint64_t> fingerprint, options_.fingerprint());
    if (fingerprint) visitor_.set_fingerprint(*fingerprint);
    return absl::OkStatus();
  }

  // Returns null if another worker leads, or if too few came.
  Attempt Lead(const Generation& generation) {
    const int64_t number = generation.number;
    auto place = std::make_unique<SeatedPlace>();
    place->claim = {.generation = generation, .token = GetEnv(kTokenVariable).value_or(NewToken())};
    place->claim.generation.regrouped = true;
    const absl::Duration wait = ReplacementWait(session_.timeouts);
    place->lobby = std::make_unique<Lobby>(place->claim.token, wait / 2, options_.multiple);
    Address address{listen_host_};
    SLUICE_RETURN_IF_ERROR(place->lobby->Listen(address, session_.tls));
    place->claim.lobby = Address{host_, address.port}.ToString();
    SLUICE_ASSIGN_OR_RETURN(const bool won, folder_.TryToClaim(place->claim));
    if (!won) return nullptr;
    place->lease.emplace(session_.timeouts.HeartbeatInterval(), [folder = folder_, number, count = 0L]() mutable {
      folder.WriteLease(number, absl::StrCat(++count));
    });

    Lobby::Attendance attendance;
    for (const absl::Duration opened = clock_;; Pause()) {
      if (folder_.Newest() > number || folder_.ReadEnd(number)) return nullptr;
      SLUICE_RETURN_IF_ERROR(CheckReadiness());
      place->lobby->Admit(visitor_);
      attendance = place->lobby->Count();
      if (clock_ - opened > std::max(wait, session_.timeouts.rendezvous)) break;
      if (attendance.ready && (attendance.present >= session_.launch.world_size || clock_ - opened > wait)) break;
    }
    const int least = std::max(options_.least_ranks, generation.too_few_ranks + 1);
    if (place->lobby->SeatWorkers(session_.launch.world_size, visitor_.worker(), least)) {
      place->seat = place->lobby->Admit(visitor_);
      return place;
    }
    place.reset();
    absl::Status too_few = absl::UnavailableError(absl::StrCat(
        generation.messages.empty() ? "" : generation.messages.back() + "; ", "the job needs ", Count(least, "worker"),
        " to go on, and has had only ", attendance.present, " for ", absl::FormatDuration(options_.patience)));
    if (clock_ - hopeful_since_ > options_.patience) {
      folder_.WriteEnd(number, too_few);
      return too_few;
    }
    folder_.WriteLease(number, GenerationFolder::kAbandoned);
    reached_ = number;
    return nullptr;
  }

  // Knocks once at the lobby of generation `number`, or proposes the next if that generation has no leader.
  Attempt Follow(int64_t number) {
    const std::string lease = folder_.ReadLease(number);
    if (std::exchange(watched_, {number, lease}) != std::pair(number, lease)) renewed_ = clock_;
    const std::optional<Claim> claim = folder_.ReadClaim(number);
    // The workers of a lobby that was too small hold back, so that those who could not reach it get their turn.
    const absl::Duration term = lease != GenerationFolder::kAbandoned ? session_.timeouts.heartbeat
                                : reached_ == number                  ? ReplacementWait(session_.timeouts) / 4
                                                                      : absl::ZeroDuration();
    if (clock_ - renewed_ >= term) {
      Generation next = claim ? claim->generation : proposal_.value_or(Generation());
      next.number = number + 1;
      proposal_ = next;
      return nullptr;
    }
    if (!claim) return nullptr;
    const bool running = IsRunning(number);
    if (running) hopeful_since_ = clock_;
    const std::optional<proto::Seat> seat = Knock(*claim);
    spare_ = running && seat && seat->answer() != proto::Seat::SEATED;
    if (!seat) return nullptr;
    reached_ = number;
    if (seat->answer() == proto::Seat::FOREIGN)
      return BadInput(session_.folder.string(), ": another job is running in this folder, with other settings or data");
    // The process in this worker's place may be dead or frozen, in which case the job will soon notice.
    taken_since_ = seat->answer() == proto::Seat::TAKEN ? std::min(taken_since_, clock_) : absl::InfiniteDuration();
    if (clock_ - taken_since_ > 3 * session_.timeouts.heartbeat + ReplacementWait(session_.timeouts)) {
      return BadInput(session_.folder.string(), ": another job is running in this folder, and has its own rank ",
                      visitor_.worker());
    }
    if (seat->answer() != proto::Seat::SEATED) return nullptr;
    auto place = std::make_unique<SeatedPlace>();
    place->claim = *claim;
    place->seat = *seat;
    return place;
  }

  bool IsRunning(int64_t number) const { return folder_.BoardOf(number)->Read().ok(); }

  std::optional<proto::Seat> Knock(const Claim& claim) {
    const absl::StatusOr<Address> address = Address::Parse(claim.lobby);
    if (!address.ok() || !CheckTokenText(claim.token).ok()) return std::nullopt;
    if (stub_ == nullptr || dialled_ != claim.lobby) stub_ = proto::Lobby::NewStub(Dial(*address, session_.tls));
    dialled_ = claim.lobby;
    grpc::ClientContext context;
    AttachToken(context, claim.token);
    context.set_deadline(absl::ToChronoTime(absl::Now() + ReplacementWait(session_.timeouts) / 4));
    proto::Seat seat;
    if (stub_->Knock(&context, visitor_, &seat).ok()) return seat;
    // A channel that has failed would wait ever longer before it tried again.
    stub_.reset();
    return std::nullopt;
  }

  const RegroupOptions& options_;
  const SessionOptions& session_;
  const GenerationFolder folder_;
  std::optional<Generation> proposal_;
  proto::Visitor visitor_;
  std::string listen_host_;
  std::string host_;
  std::unique_ptr<proto::Lobby::Stub> stub_;
  std::string dialled_;
  // The generation and the lease that were last read, and the last generation whose lobby answered.
  std::pair<int64_t, std::string> watched_;
  int64_t reached_ = 0;
  // Whether the last knock found a generation running without this worker.
  bool spare_ = false;

  absl::Duration paused_at_ = MonotonicNow();
  // The time that this worker has waited. The times below it are by this clock.
  absl::Duration clock_;
  absl::Duration renewed_;
  // When a generation was last seen to run.
  absl::Duration hopeful_since_;
  absl::Duration taken_since_ = absl::InfiniteDuration();
};

}  // namespace

absl::Duration ReplacementWait(const Timeouts& timeouts) {
  return std::clamp(2 * timeouts.heartbeat, absl::Seconds(2), absl::Seconds(5));
}

bool HasLiveGeneration(const GenerationFolder& folder, const Timeouts& timeouts) {
  const int64_t number = folder.Newest();
  if (number == 0 || folder.ReadEnd(number)) return false;
  const std::string lease = folder.ReadLease(number);
  const absl::Duration start = MonotonicNow();
  for (; MonotonicNow() - start < 3 * timeouts.HeartbeatInterval(); absl::SleepFor(kPause)) {
    if (folder.Newest() != number || folder.ReadLease(number) != lease) return true;
  }
  return false;
}

absl::StatusOr<std::unique_ptr<Place>> Regroup(const RegroupOptions& options) { return Seeker(options).Run(); }

}  // namespace sluice
