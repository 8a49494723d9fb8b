#include "sluice/trainer/batching.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "sluice/base/status.h"
#include "sluice/models/side_inputs.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

// What the first steps of a job look like. They depend neither on its length nor on where it was resumed.
struct Survey {
  explicit Survey(DataSource data) {
    constexpr int64_t kSamples = 4096;
    data.sampler.limit.reset();
    data.sampler.first_step = data.sampler.first_position = 0;
    steps = std::clamp<int64_t>(kSamples / data.sampler.batch_size, 1, 256);
    for (int64_t step = 0; step < steps; ++step) {
      const std::vector<std::vector<int64_t>> parts = data.Divide(step);
      most_microbatches = std::max(most_microbatches, std::ssize(parts));
      for (const std::vector<int64_t>& part : parts) Add(data, data.dataset.SequencesOf(part));
    }
  }

  void Add(const DataSource& data, const std::vector<int64_t>& samples) {
    int64_t own = 0;
    int64_t longest = 0;
    for (const int64_t sample : samples) {
      const SequenceSize size = data.dataset.size_of(sample);
      own += size.tokens;
      longest = std::max(longest, size.tokens);
      targets += static_cast<double>(size.targets);
      squares += std::pow(size.tokens, 2);
    }
    ++microbatches;
    tokens += static_cast<double>(own);
    padded_tokens += static_cast<double>(data.packing ? own : longest * std::ssize(samples));
    most_tokens = std::max(most_tokens, own);
  }

  int64_t steps;
  int64_t most_microbatches = 0;
  int64_t most_tokens = 0;
  // Totals over those steps. `squares` adds up the squares of the examples' lengths.
  double microbatches = 0;
  double tokens = 0;
  double padded_tokens = 0;
  double targets = 0;
  double squares = 0;
};

int64_t DivideUp(int64_t size, int64_t divisor) { return (size + divisor - 1) / divisor; }

// The most tokens of one sample, which for a pair is two sequences.
int64_t SampleTokens(const JobTask& task) { return task.sequence_length * task.data.training.sequences_per_sample; }

absl::Status CheckBatching(const LoadedConfig& config, const JobTask& task) {
  const proto::ScheduleConfig& schedule = config.values.schedule();
  if (config.values.data().padding() == "none" && !task.respects_documents) {
    return config.Refuse("data.padding",
                         "is none, but this model does not declare that it keeps the examples in a row apart "
                         "(Task::respects_documents)");
  }
  if (!schedule.has_microbatch_tokens()) return absl::OkStatus();
  if (!task.takes_tokens()) return config.Refuse("schedule.microbatch_tokens", "is for a model that takes tokens");
  if (schedule.has_microbatches()) {
    return config.Refuse("schedule.microbatch_tokens", schedule.has_file()
                                                           ? "cannot be used with schedule.file"
                                                           : "cannot be used with schedule.microbatches");
  }
  if (schedule.microbatch_tokens() >= SampleTokens(task)) return absl::OkStatus();
  return config.Refuse("schedule.microbatch_tokens",
                       absl::StrCat("is ", schedule.microbatch_tokens(), ", but one sample may have ",
                                    SampleTokens(task), " tokens; raise it, or lower data.sequence_length"));
}

// The tokens of a microbatch whose samples all have the full sequence length.
int64_t FullTokens(const JobTask& task, const DataSource& data) {
  return DivideUp(data.sampler.batch_size, data.microbatches) * SampleTokens(task);
}

}  // namespace

absl::StatusOr<DataSource> ResolveBatches(LoadedConfig& config, const JobTask& task) {
  SLUICE_RETURN_IF_ERROR(CheckBatching(config, task));
  SLUICE_ASSIGN_OR_RETURN(Sampler sampler, ResolveSizes(config, task.samples));
  sampler.mix = task.data.mix;
  proto::ScheduleConfig& schedule = *config.values.mutable_schedule();
  const int64_t replicas = config.values.parallel().data();
  const int64_t budget = schedule.microbatch_tokens();
  if (budget > 0)
    schedule.set_microbatches(static_cast<int>(DivideUp(sampler.batch_size, replicas * (budget / SampleTokens(task)))));
  DataSource data{task.data.training, sampler, replicas * schedule.microbatches()};
  data.gives_row_lengths = task.data.has_examples && task.model.side_inputs.contains(kRowLengths);

  const std::string& padding = config.values.data().padding();
  const bool packs = padding.empty() ? task.work && !task.data.began_padded : padding == "none";
  if (!packs || !task.data.has_examples) return data;
  data.packing = {FullTokens(task, data), 1, [work = task.work](SequenceSize size) {
                    return work ? work->Flops(size) : static_cast<double>(size.tokens);
                  }};
  if (budget > 0) {
    data.packing->capacity = budget;
    data.microbatches = data.packing->increment = replicas;
    schedule.set_microbatches(static_cast<int>(DivideUp(Survey(data).most_microbatches, replicas)));
  } else if (!schedule.has_file()) {
    // Memory is planned for the capacity. A rare step with longer examples than this takes another microbatch.
    const int64_t usual = Survey(data).most_tokens;
    data.packing->capacity = std::clamp(usual + usual / 8, SampleTokens(task), data.packing->capacity);
  }
  return data;
}

MicrobatchShape LargestMicrobatch(const JobTask& task, const DataSource& data) {
  const auto tokens = static_cast<double>(data.packing ? data.packing->capacity : FullTokens(task, data));
  return {tokens, tokens, static_cast<double>(task.sequence_length)};
}

MicrobatchShape MeanMicrobatch(const JobTask& task, const DataSource& data) {
  if (!task.data.has_examples) return LargestMicrobatch(task, data);
  const Survey survey(data);
  return {survey.padded_tokens / survey.microbatches, survey.targets / survey.microbatches,
          survey.squares / survey.tokens};
}

double MeanStepTokens(const JobTask& task, const DataSource& data) {
  if (!task.data.has_examples) return static_cast<double>(data.sampler.batch_size * SampleTokens(task));
  const Survey survey(data);
  return survey.tokens / static_cast<double>(survey.steps);
}

}  // namespace sluice
