#include "sluice/data/data_source.h"

#include <algorithm>

#include "ATen/ops/tensor.h"
#include "sluice/base/status.h"
#include "sluice/models/objectives.h"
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
  const std::vector<int64_t> sequences = dataset.SequencesOf(samples);
  absl::StatusOr<Microbatch> data = packing ? ReadAsOneRow(dataset, sequences) : dataset.read(sequences);
  const bool pairs = dataset.sequences_per_sample == 2;
  if (!data.ok() || (!gives_row_lengths && !pairs)) return data;
  std::vector<int32_t> lengths(packing ? 1 : sequences.size());
  std::vector<int64_t> spans;
  for (int64_t i = 0; i < std::ssize(sequences); ++i) {
    const int64_t begin = packing ? lengths[0] : i * data->input.toTensor().size(1);
    const int64_t tokens = dataset.size_of(sequences[i]).tokens;
    spans.insert(spans.end(), {begin, begin + tokens});
    lengths[packing ? 0 : i] += static_cast<int32_t>(tokens);
  }
  if (gives_row_lengths) data->side_inputs[kRowLengths] = at::tensor(lengths);
  if (gives_row_lengths && pairs) data->side_inputs[kLossWeight] = static_cast<double>(samples.size());
  if (pairs) data->side_inputs[kSequenceSpans] = at::tensor(spans).view({-1, 2});
  return data;
}

std::vector<std::vector<int64_t>> DataSource::Divide(int64_t step) const {
  const std::vector<int64_t> samples = sampler.Step(step);
  const int64_t count = std::min(std::ssize(samples), microbatches);
  std::vector<std::vector<int64_t>> parts;
  if (packing) {
    // A pair stays in one microbatch.
    std::vector<SequenceSize> sizes(samples.size());
    for (size_t i = 0; const SequenceSize size : Sizes(step)) {
      SequenceSize& total = sizes[i++ / dataset.sequences_per_sample];
      total.tokens += size.tokens;
      total.targets += size.targets;
    }
    parts = packing->Divide(sizes, count);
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
  for (const int64_t sequence : dataset.SequencesOf(sampler.Step(step))) sizes.push_back(dataset.size_of(sequence));
  return sizes;
}

}  // namespace sluice
