#include "sluice/data/packing.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ATen/ops/cat.h"
#include "sluice/base/status.h"
#include "sluice/models/side_inputs.h"

namespace sluice {
namespace {

using Division = std::vector<std::vector<int64_t>>;

// Gives each example in `order` to the cheapest microbatch that has room. Returns nothing if one finds none.
Division Deal(std::span<const SequenceSize> sizes, std::span<const std::pair<double, int64_t>> order, int64_t count,
              int64_t capacity) {
  Division parts(count);
  std::vector<int64_t> tokens(count);
  std::set<std::pair<double, int64_t>> loads;
  for (int64_t i = 0; i < count; ++i) loads.emplace(0, i);
  for (const auto& [cost, example] : order) {
    const int64_t length = sizes[example].tokens;
    const auto found = std::ranges::find_if(
        loads, [&](const auto& load) { return tokens[load.second] == 0 || tokens[load.second] + length <= capacity; });
    if (found == loads.end()) return {};
    const auto [load, part] = loads.extract(found).value();
    parts[part].push_back(example);
    tokens[part] += length;
    loads.emplace(load + cost, part);
  }
  for (std::vector<int64_t>& part : parts) std::ranges::sort(part);
  return parts;
}

}  // namespace

Division Packing::Divide(std::span<const SequenceSize> sizes, int64_t fewest) const {
  if (sizes.empty()) return {};
  std::vector<std::pair<double, int64_t>> order;
  int64_t tokens = 0;
  for (const SequenceSize size : sizes) {
    order.emplace_back(std::max(1.0, cost(size)), order.size());
    tokens += size.tokens;
  }
  std::ranges::stable_sort(order, std::greater(), &std::pair<double, int64_t>::first);
  for (int64_t count = std::max(fewest, (tokens + capacity - 1) / capacity);; count += 1 + count / 32) {
    count = std::min(std::ssize(sizes), (count + increment - 1) / increment * increment);
    if (Division parts = Deal(sizes, order, count, capacity); !parts.empty()) return parts;
  }
}

absl::StatusOr<Microbatch> ReadAsOneRow(const Dataset& dataset, std::span<const int64_t> samples) {
  if (samples.size() == 1) return dataset.read(samples);
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> targets;
  std::vector<int64_t> lengths;
  for (const int64_t& sample : samples) {
    SLUICE_ASSIGN_OR_RETURN(const Microbatch one, dataset.read({&sample, 1}));
    lengths.push_back(inputs.emplace_back(one.input.toTensor()).size(1));
    targets.push_back(one.target.toTensor());
  }
  return Microbatch{at::cat(inputs, 1), at::cat(targets, 1), {{kDocumentLengths, lengths}}};
}

}  // namespace sluice
