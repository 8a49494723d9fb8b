#include "sluice/data/data_source.h"

#include <algorithm>

#include "sluice/base/status.h"

namespace sluice {
namespace {

// Reads one data-parallel replica's microbatches. If `wanted` is false, returns the right number of empty ones.
absl::StatusOr<Batch> Read(const DataSource& source, int64_t step, int replica, int replicas, bool wanted) {
  const std::vector<int64_t> samples = source.sampler.Step(step);
  const int64_t microbatches = std::min(std::ssize(samples), source.microbatches);
  const Range share = EvenPart(microbatches, replicas, replica);
  Batch batch(share.size());
  for (int64_t i = 0; wanted && i < share.size(); ++i) {
    const Range part = EvenPart(std::ssize(samples), microbatches, share.start + i);
    SLUICE_ASSIGN_OR_RETURN(batch[i], source.dataset.read(std::span(samples).subspan(part.start, part.size())));
  }
  return batch;
}

}  // namespace

absl::StatusOr<Batch> DataSource::ReadGlobalBatch(int64_t step) const {
  return Read(*this, step, 0, 1, /*wanted=*/true);
}

absl::StatusOr<Batch> DataSource::ReadReplicaBatch(int64_t step, const Pipeline& pipeline) const {
  const Group& replicas = *pipeline.groups().data;
  return Read(*this, step, replicas.rank(), replicas.size(), pipeline.needs_inputs() || pipeline.needs_targets());
}

std::vector<SequenceSize> DataSource::Sizes(int64_t step) const {
  std::vector<SequenceSize> sizes;
  for (const int64_t sample : sampler.Step(step)) sizes.push_back(dataset.size_of(sample));
  return sizes;
}

}  // namespace sluice
