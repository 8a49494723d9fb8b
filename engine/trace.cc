#include "sluice/engine/trace.h"

#include <algorithm>

#include "sluice/base/clock.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/comm/value_codec.h"

namespace sluice {
namespace {

constexpr int kRoundTrips = 8;

double Microseconds() { return absl::ToDoubleMicroseconds(MonotonicNow()); }

// Returns, on rank 0, how many microseconds each rank's clock is ahead of rank 0's.
absl::StatusOr<std::vector<double>> ClockLeads(Communicator& world) {
  std::vector<double> leads(world.size());
  for (int peer = 1; peer < world.size(); ++peer) {
    double quickest = INFINITY;
    for (int trip = 0; trip < kRoundTrips && world.rank() == peer; ++trip) {
      SLUICE_RETURN_IF_ERROR(ReceiveValue(world, 0, "request for the time").status());
      SLUICE_RETURN_IF_ERROR(SendValue(world, 0, "the time", Microseconds()));
    }
    for (int trip = 0; trip < kRoundTrips && world.rank() == 0; ++trip) {
      const double asked = Microseconds();
      SLUICE_RETURN_IF_ERROR(SendValue(world, peer, "request for the time", Value()));
      SLUICE_ASSIGN_OR_RETURN(const Value theirs, ReceiveValue(world, peer, "the time"));
      const double answered = Microseconds();
      if (answered - asked < quickest) leads[peer] = theirs.toDouble() - (asked + answered) / 2;
      quickest = std::min(quickest, answered - asked);
    }
  }
  return leads;
}

}  // namespace

absl::StatusOr<std::string> MergeTraces(Communicator& world, const std::vector<BusyTimer::Span>& own) {
  Json spans = Json::array();
  for (const auto& [name, start, end] : own)
    spans.push_back({name, absl::ToDoubleMicroseconds(start), absl::ToDoubleMicroseconds(end - start)});
  SLUICE_ASSIGN_OR_RETURN(const std::vector<double> leads, ClockLeads(world));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> all, GatherValues(world, "trace", spans.dump()));
  if (world.rank() != 0) return "";

  const double origin = own.empty() ? 0 : absl::ToDoubleMicroseconds(own[0].start);
  Json events = Json::array();
  for (int rank = 0; rank < world.size(); ++rank) {
    const std::string title = absl::StrCat("rank ", rank, " on ", world.session().members()[rank].host);
    events.push_back({{"ph", "M"}, {"name", "thread_name"}, {"pid", 0}, {"tid", rank}, {"args", {{"name", title}}}});
    for (const Json& span : Json::parse(all[rank].toStringRef())) {
      // Perfetto drops what starts before zero, and another rank may have started a little sooner.
      constexpr double kLeadIn = 1e6;
      events.push_back({{"ph", "X"},
                        {"name", span[0]},
                        {"pid", 0},
                        {"tid", rank},
                        {"ts", span[1].get<double>() - leads[rank] - origin + kLeadIn},
                        {"dur", span[2]}});
    }
  }
  return ToText(Json{{"traceEvents", std::move(events)}}) + "\n";
}

}  // namespace sluice
