// What is known about GPUs without having them: a table of common cards, and the descriptions of a user's own.

#ifndef SLUICE_TRAINER_PLANNING_CARDS_H_
#define SLUICE_TRAINER_PLANNING_CARDS_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "c10/core/ScalarType.h"

namespace sluice {

// Rates are for a second.
struct Card {
  std::string name;
  double memory = 0;
  // The data sheet's dense FLOP/s for bf16 or fp16 matmuls with fp32 accumulation.
  double flops = 0;
  // The bytes that move in its memory, to another card of its host, and to its host.
  double memory_bandwidth = 0;
  double link_bandwidth = 12e9;
  double host_bandwidth = 22e9;
  bool has_bf16 = true;
  // See HasGroupedMatmul().
  bool has_grouped_matmul = false;
};

// Returns the card that CUDA calls `name`, if it is in the table.
std::optional<Card> CardNamed(std::string_view name);

// Returns Card::flops of that card, which is the denominator of model FLOPs utilisation (MFU). Returns nullopt for
// fp32.
std::optional<double> PeakFlops(std::string_view name, c10::ScalarType precision);

// Returns a card for each rank, from a list such as "2xrtx3090,rtx4090", or from the YAML file of that name.
absl::StatusOr<std::vector<Card>> ParseDevices(const std::string& devices);

}  // namespace sluice

#endif  // SLUICE_TRAINER_PLANNING_CARDS_H_
