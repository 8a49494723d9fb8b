#include "sluice/data/data_source.h"

#include <algorithm>

#include "ATen/ops/tensor.h"
#include "sluice/base/status.h"
#include "sluice/models/side_inputs.h"

namespace sluice {
namespace {

// Reads one data-parallel replica's microbatches. If `wanted` is false, returns the right number of empty ones.
absl::StatusOr<Batch> ReadShare(const DataSource& source, int64_t step, int replica, int replicas, bool wanted) {
  const std::vector<std::vector<int64_t>> parts = source.Divide(step);
  const Range share = EvenPart(std::ssize(parts), replicas, replica);
  Batch batch(share.size());
  for (int64_t i = 0; wanted && i < share.size(); ++i) {
    SLUICE_ASSIGN_OR_RETURN(batch[i], source.Read(parts[share.start + i]));
  }
  return batch;
}

}  // namespace

absl::StatusOr<Batch> DataSource::ReadGlobalBatch(int64_t step) const {
  return ReadShare(*this, step, 0, 1, /*wanted=*/true);
}

absl::StatusOr<Batch> DataSource::ReadReplicaBatch(int64_t step, const Pipeline& pipeline) const {
  const Group& replicas = *pipeline.groups().data;
  return ReadShare(*this, step, replicas.rank(), replicas.size(), pipeline.needs_inputs() || pipeline.needs_targets());
}

absl::StatusOr<Microbatch> DataSource::Read(std::span<const int64_t> samples) const {
  absl::StatusOr<Microbatch> data = packing ? ReadAsOneRow(dataset, samples) : dataset.read(samples);
  if (!data.ok() || !gives_row_lengths) return data;
  std::vector<int32_t> lengths(packing ? 1 : samples.size());
  for (size_t i = 0; i < samples.size(); ++i)
    lengths[packing ? 0 : i] += static_cast<int32_t>(dataset.size_of(samples[i]).tokens);
  data->side_inputs[kRowLengths] = at::tensor(lengths);
  return data;
}

std::vector<std::vector<int64_t>> DataSource::Divide(int64_t step) const {
  const std::vector<int64_t> samples = sampler.Step(step);
  const int64_t count = std::min(std::ssize(samples), microbatches);
  std::vector<std::vector<int64_t>> parts;
  if (packing) {
    parts = packing->Divide(Sizes(step), count);
    for (std::vector<int64_t>& part : parts) {
      for (int64_t& place : part) place = samples[place];
    }
    return parts;
  }
  for (int64_t i = 0; i < count; ++i) {
    const Range part = EvenPart(std::ssize(samples), count, i);
    parts.emplace_back(samples.begin() + part.start, samples.begin() + part.end);
  }
  return parts;
}

std::vector<SequenceSize> DataSource::Sizes(int64_t step) const {
  std::vector<SequenceSize> sizes;
  for (const int64_t sample : sampler.Step(step)) sizes.push_back(dataset.size_of(sample));
  return sizes;
}

}  // namespace sluice
