// Parses JSON that keeps the order of its keys, in time and memory that are linear in its size.

#ifndef SLUICE_BASE_ORDERED_JSON_H_
#define SLUICE_BASE_ORDERED_JSON_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice {

// Parses any JSON value that is nested at most 64 deep and holds at most a million values. Returns kInvalidArgument for
// anything else. If a key is repeated, its last value counts.
//
// With `packs_integers`, a list of 32-bit integers directly inside the outermost object becomes a binary value, which
// takes a quarter of the memory and counts as one value.
absl::StatusOr<OrderedJson> ParseOrderedJson(std::string_view text, bool packs_integers = false);

// Returns the items of a list of 32-bit integers or booleans, packed or not, or nullopt for any other value.
std::optional<std::vector<int32_t>> IntegersOf(const OrderedJson& list);

// Returns the value of `key`, or null if `json` is no object or lacks the key.
const OrderedJson& At(const OrderedJson& json, std::string_view key);

}  // namespace sluice

#endif  // SLUICE_BASE_ORDERED_JSON_H_
