#include "sluice/data/dataset.h"

#include <algorithm>
#include <memory>

#include "ATen/ops/full.h"
#include "ATen/ops/zeros.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/data/sampler.h"
#include "sluice/models/language_model.h"

namespace sluice {

std::vector<int64_t> Dataset::SequencesOf(std::span<const int64_t> some) const {
  std::vector<int64_t> sequences;
  for (const int64_t sample : some) {
    for (int i = 0; i < sequences_per_sample; ++i) sequences.push_back(sample * sequences_per_sample + i);
  }
  return sequences;
}

Dataset Select(const Dataset& whole, int64_t count, const std::function<int64_t(int64_t)>& index_of) {
  const auto sequence_of = [index_of, each = whole.sequences_per_sample](int64_t sequence) {
    return index_of(sequence / each) * each + sequence % each;
  };
  return {count,
          [read = whole.read, sequence_of](std::span<const int64_t> sequences) {
            std::vector<int64_t> own(sequences.size());
            std::ranges::transform(sequences, own.begin(), sequence_of);
            return read(own);
          },
          [size_of = whole.size_of, sequence_of](int64_t sequence) { return size_of(sequence_of(sequence)); },
          whole.sequences_per_sample};
}

Dataset Without(const Dataset& whole, std::vector<int64_t> left_out) {
  // Each entry becomes the number of samples that are kept before it.
  for (int64_t i = 0; i < std::ssize(left_out); ++i) left_out[i] -= i;
  const auto kept_before = std::make_shared<const std::vector<int64_t>>(std::move(left_out));
  return Select(whole, whole.samples - std::ssize(*kept_before), [kept_before](int64_t index) {
    return index + (std::ranges::upper_bound(*kept_before, index) - kept_before->begin());
  });
}

std::pair<Dataset, Dataset> HoldOut(const Dataset& whole, int64_t count, std::optional<uint64_t> seed) {
  const int64_t rest = whole.samples - count;
  if (!seed)
    return {{rest, whole.read, whole.size_of, whole.sequences_per_sample},
            Select(whole, count, [rest](int64_t index) { return rest + index; })};
  const auto chosen = std::make_shared<std::vector<int64_t>>(count);
  for (int64_t i = 0; i < count; ++i) (*chosen)[i] = Permute(i, whole.samples, HashText(*seed, "held out"));
  std::ranges::sort(*chosen);
  return {Without(whole, *chosen), Select(whole, count, [chosen](int64_t index) { return (*chosen)[index]; })};
}

Dataset Concatenate(const std::vector<Dataset>& parts) {
  if (parts.size() <= 1) return parts.empty() ? Dataset() : parts[0];
  const auto locate = [shared =
                           std::make_shared<const std::vector<Dataset>>(parts)](int64_t& sample) -> const Dataset& {
    auto part = shared->begin();
    for (const int each = part->sequences_per_sample; sample >= part->samples * each; ++part)
      sample -= part->samples * each;
    return *part;
  };
  Dataset all{.sequences_per_sample = parts[0].sequences_per_sample};
  for (const Dataset& part : parts) all.samples += part.samples;
  all.size_of = [locate](int64_t sample) {
    const Dataset& part = locate(sample);
    return part.size_of(sample);
  };
  all.read = [locate, size_of = all.size_of](std::span<const int64_t> samples) -> absl::StatusOr<Microbatch> {
    int64_t width = 1;
    for (const int64_t sample : samples) width = std::max(width, size_of(sample).tokens);
    const at::Tensor inputs = at::zeros({std::ssize(samples), width}, at::kLong);
    const at::Tensor targets = at::full(inputs.sizes(), kIgnoredTarget, at::kLong);
    for (int64_t row = 0; int64_t sample : samples) {
      const Dataset& part = locate(sample);
      SLUICE_ASSIGN_OR_RETURN(const Microbatch one, part.read({&sample, 1}));
      const int64_t length = one.input.toTensor().size(1);
      inputs[row].narrow(0, 0, length).copy_(one.input.toTensor()[0]);
      targets[row++].narrow(0, 0, length).copy_(one.target.toTensor()[0]);
    }
    return Microbatch{inputs, targets};
  };
  return all;
}

}  // namespace sluice
