#include "sluice/trainer/preference.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <iostream>
#include <map>

#include "ATen/ops/cat.h"
#include "ATen/ops/tensor.h"
#include "sluice/base/clock.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/models/objectives.h"

namespace sluice {
namespace {

// The checkpoint's file: an Entry for each pair, little-endian, in the order of the keys.
constexpr char kReferenceFile[] = "reference_log_probabilities.bin";

struct Entry {
  uint64_t key;
  std::array<double, 2> log_probabilities;
};

// Returns a hash of each pair's tokens and targets. A pair is known by it, so the stored values stay right whatever
// happens to the order of the data, its held-out share or its truncation. Checkpoints store it.
std::vector<uint64_t> KeysOf(const Microbatch& data) {
  const at::Tensor inputs = data.input.toTensor().contiguous();
  const at::Tensor targets = data.target.toTensor().contiguous();
  const at::Tensor& given = data.side_inputs.at(kSequenceSpans).toTensor();
  const auto spans = given.accessor<int64_t, 2>();
  std::vector<uint64_t> keys(spans.size(0) / 2);
  for (int64_t sequence = 0; sequence < spans.size(0); ++sequence) {
    uint64_t& key = keys[sequence / 2];
    key = HashNumber(key, spans[sequence][1] - spans[sequence][0]);
    for (int64_t i = spans[sequence][0]; i < spans[sequence][1]; ++i)
      key = HashNumber(HashNumber(key, inputs.const_data_ptr<int64_t>()[i]), targets.const_data_ptr<int64_t>()[i]);
  }
  return keys;
}

DataSource InOrder(DataSource data) {
  data.sampler = {data.dataset.samples, data.sampler.batch_size, std::nullopt, data.dataset.samples};
  return data;
}

class Preference final : public Objective {
 public:
  Preference(const DataSource& training, const DataSource& held_out) : sources_{InOrder(training), InOrder(held_out)} {}

  absl::StatusOr<std::optional<std::string>> Prepare(Pipeline& pipeline, const Files& saved,
                                                     const StopPoll& reason_to_stop) override {
    const std::string_view bytes = saved.contains(kReferenceFile) ? saved.at(kReferenceFile) : std::string_view();
    for (size_t offset = 0; offset + sizeof(Entry) <= bytes.size(); offset += sizeof(Entry)) {
      Entry entry{};
      std::memcpy(&entry, bytes.data() + offset, sizeof(Entry));
      reference_.emplace_hint(reference_.end(), entry.key, entry.log_probabilities);
    }
    Session& session = pipeline.session();
    const int64_t total = sources_[0].dataset.samples + sources_[1].dataset.samples;
    int64_t done = 0;
    absl::Duration next_line;
    for (const DataSource& data : sources_) {
      for (int64_t step = 0; data.sampler.Position(step) < data.sampler.samples; ++step) {
        session.Work("the reading of the pairs");
        SLUICE_ASSIGN_OR_RETURN(const Batch batch, data.ReadGlobalBatch(step));
        std::vector<uint64_t> keys;
        for (const Microbatch& each : batch) std::ranges::copy(KeysOf(each), std::back_inserter(keys));
        done += std::ssize(keys);
        if (std::ranges::all_of(keys, [&](uint64_t key) { return reference_.contains(key); })) continue;
        if (session.rank() == 0 && MonotonicNow() >= next_line) {
          std::cout << "Computing the reference log-probabilities: " << done - std::ssize(keys) << " of "
                    << Count(total, "pair") << "\n"
                    << std::flush;
          next_line = MonotonicNow() + absl::Seconds(15);
        }
        SLUICE_ASSIGN_OR_RETURN(std::optional<std::string> stop, Compute(pipeline, batch, keys, reason_to_stop));
        if (stop) return stop;
      }
    }
    // Resets the timers, so that this work does not count as the first step's.
    SLUICE_RETURN_IF_ERROR(pipeline.FetchStatistics().status());
    return std::nullopt;
  }

  void AddFiles(Files& files) const override {
    std::string& bytes = files[kReferenceFile];
    for (const auto& [key, values] : reference_) {
      const Entry entry{key, values};
      bytes.append(reinterpret_cast<const char*>(&entry), sizeof(Entry));
    }
  }

  absl::Status ForwardBackward(Pipeline& pipeline, Batch batch) override {
    AddReference(batch);
    return pipeline.ForwardBackward(batch);
  }

  absl::StatusOr<std::map<std::string, double>> Evaluate(Pipeline& pipeline, const DataSource& data) override {
    return EvaluateEpoch(pipeline, data, [this](Batch& batch) { AddReference(batch); });
  }

 private:
  // Runs all replicas' `batch`, whose pairs have `keys`. Returns rank 0's reason to stop.
  absl::StatusOr<std::optional<std::string>> Compute(Pipeline& pipeline, const Batch& batch,
                                                     const std::vector<uint64_t>& keys,
                                                     const StopPoll& reason_to_stop) {
    const MeshGroups& groups = pipeline.groups();
    SLUICE_ASSIGN_OR_RETURN(
        const Evaluation result,
        pipeline.Forward(ShareOf(batch, groups.data->rank(), groups.data->size()), {.loss = false}));
    std::vector<at::Tensor> sums;
    sums.reserve(result.outputs.size());
    for (const Value& output : result.outputs)
      sums.push_back(SumOverSpans(output.toTensor(), batch[sums.size()].side_inputs.at(kSequenceSpans).toTensor()));
    const Value own =
        sums.empty() ? Value() : c10::ivalue::Tuple::create(at::cat(sums).view({-1, 2}), reason_to_stop());
    SLUICE_ASSIGN_OR_RETURN(const Value shared,
                            BroadcastValue(groups.world->communicator(), "the reference log-probabilities", own));
    const auto& items = shared.toTupleRef().elements();
    const auto values = items[0].toTensor().accessor<double, 2>();
    for (int64_t i = 0; i < std::ssize(keys); ++i)
      reference_.try_emplace(keys[i], std::array{values[i][0], values[i][1]});
    return items[1].toOptional<std::string>();
  }

  void AddReference(Batch& batch) const {
    for (Microbatch& data : batch) {
      if (data.input.isNone()) continue;
      std::vector<double> values;
      for (const uint64_t key : KeysOf(data)) std::ranges::copy(reference_.at(key), std::back_inserter(values));
      data.side_inputs[kReferenceLogProbabilities] = at::tensor(values);
    }
  }

  const std::array<DataSource, 2> sources_;
  // Every rank has all values.
  std::map<uint64_t, std::array<double, 2>> reference_;
};

}  // namespace

std::unique_ptr<Objective> PreferenceObjective(const DataSource& training, const DataSource& held_out) {
  return std::make_unique<Preference>(training, held_out);
}

}  // namespace sluice
