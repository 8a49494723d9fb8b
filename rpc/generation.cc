#include "sluice/rpc/generation.h"

#include "sluice/base/json.h"

namespace sluice {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Generation, number, restarts, failures, messages, too_few_ranks, regrouped)

std::optional<Generation> Generation::Parse(std::string_view text) {
  try {
    return ParseJsonObject(text).value_or(Json()).get<Generation>();
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

std::string Generation::ToText() const { return sluice::ToText(Json(*this)); }

Generation Generation::Next(const absl::Status& failure, bool was_healthy) const {
  // The text must fit an environment variable.
  constexpr size_t kMaxMessages = 10;
  constexpr size_t kMaxMessageBytes = 1000;
  Generation next = *this;
  ++next.number;
  if (was_healthy) next.restarts = 0;
  if (failure.ok()) return next;
  ++next.restarts;
  ++next.failures;
  next.messages.emplace_back(failure.message().substr(0, kMaxMessageBytes));
  if (next.messages.size() > kMaxMessages) next.messages.erase(next.messages.begin());
  return next;
}

}  // namespace sluice
