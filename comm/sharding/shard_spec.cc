#include "sluice/comm/sharding/shard_spec.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/strings/str_cat.h"

namespace sluice {

Range EvenPart(int64_t size, int64_t parts, int64_t index) {
  const auto start = [&](int64_t part) { return part * (size / parts) + std::min(part, size % parts); };
  return {start(index), start(index + 1)};
}

absl::StatusOr<std::vector<Box>> ShardSpec::Boxes(std::span<const int64_t> shape, int ranks) const {
  const int dims = static_cast<int>(shape.size());
  std::vector<Cut> resolved = cuts;
  std::set<int> cut_dims;
  int64_t product = 1;
  for (Cut& cut : resolved) {
    if (cut.dim < -dims || cut.dim >= dims)
      return absl::FailedPreconditionError(
          absl::StrCat("a tensor of ", dims, " dimensions has no dimension ", cut.dim));
    cut.dim = (cut.dim + dims) % dims;
    if (!cut_dims.insert(cut.dim).second)
      return absl::FailedPreconditionError(absl::StrCat("dimension ", cut.dim, " is cut twice"));
    if (cut.parts < 0) return absl::FailedPreconditionError("a cut cannot have a negative number of parts");
    if (product <= ranks) product *= std::max(1, cut.parts);
  }
  if (std::ranges::count(cuts, 0, &Cut::parts) > 1)
    return absl::FailedPreconditionError("only one cut may leave its number of parts open");
  if (const auto open = std::ranges::find(resolved, 0, &Cut::parts); open != resolved.end() && ranks % product == 0) {
    open->parts = static_cast<int>(ranks / product);
    product = ranks;
  }
  if (!cuts.empty() && product != ranks)
    return absl::FailedPreconditionError(absl::StrCat("a grid of ", product, " parts does not fit ", ranks, " ranks"));

  std::vector<Box> boxes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const int64_t size : shape) boxes[rank].push_back({0, size});
    for (int rest = rank; const Cut& cut : std::views::reverse(resolved)) {
      boxes[rank][cut.dim] = EvenPart(shape[cut.dim], cut.parts, rest % cut.parts);
      rest /= cut.parts;
    }
  }
  return boxes;
}

}  // namespace sluice
