#include "sluice/data/token_data.h"

#include <algorithm>
#include <utility>

#include "ATen/ops/empty.h"
#include "ATen/ops/full.h"
#include "ATen/ops/zeros.h"
#include "sluice/base/hash.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/models/language_model.h"

namespace sluice {
namespace {

static_assert(kIgnoredLabel == kIgnoredTarget);

absl::StatusOr<Microbatch> ReadStream(const TokenStream& tokens, int64_t length, std::span<const int64_t> samples) {
  const at::Tensor rows = at::empty({std::ssize(samples), length + 1}, at::kLong);
  for (int64_t row = 0; row < std::ssize(samples); ++row) {
    SLUICE_RETURN_IF_ERROR(tokens.Read(samples[row] * length,
                                       std::span(rows.mutable_data_ptr<int64_t>() + row * (length + 1), length + 1)));
  }
  return Microbatch{rows.narrow(1, 0, length), rows.narrow(1, 1, length)};
}

// Returns an example's token ids, followed by its labels.
std::span<const int32_t> ExampleAt(const TokenCache& cache, int64_t index) {
  const int64_t start = index == 0 ? 0 : cache.entries()[index - 1].end;
  return cache.numbers().subspan(start, cache.entries()[index].end - start);
}

// Returns the number of input tokens of an example truncated to `length`. The last token is only a target.
int64_t InputsOf(const TokenCache& cache, int64_t index, int64_t length) {
  return std::min<int64_t>(std::ssize(ExampleAt(cache, index)) / 2, length) - 1;
}

SequenceSize SizeOfExample(const TokenCache& cache, int64_t length, int64_t index) {
  const std::span<const int32_t> numbers = ExampleAt(cache, index);
  const int64_t count = InputsOf(cache, index, length);
  const int64_t ignored = std::ranges::count(numbers.subspan(numbers.size() / 2 + 1, count), kIgnoredTarget);
  cache.file().Release();
  return {count, count - ignored};
}

Microbatch ReadExamples(const TokenCache& cache, int64_t length, std::span<const int64_t> samples) {
  int64_t width = 1;
  for (const int64_t index : samples) width = std::max(width, InputsOf(cache, index, length));
  // Attention is causal, so no token sees the padding after it.
  const at::Tensor inputs = at::zeros({std::ssize(samples), width}, at::kLong);
  const at::Tensor targets = at::full(inputs.sizes(), kIgnoredTarget, at::kLong);
  for (int64_t row = 0; const int64_t index : samples) {
    const std::span<const int32_t> numbers = ExampleAt(cache, index);
    const int64_t count = InputsOf(cache, index, length);
    std::ranges::copy(numbers.first(count), inputs.mutable_data_ptr<int64_t>() + row * width);
    std::ranges::copy(numbers.subspan(numbers.size() / 2 + 1, count),
                      targets.mutable_data_ptr<int64_t>() + row++ * width);
  }
  cache.file().Release();
  return {inputs, targets};
}

ExampleOptions ExampleOptionsOf(const proto::DataConfig& config, const TokenContext& context) {
  using enum ExampleOptions::TrainOn;
  ExampleOptions options{.ignored = {config.ignore().begin(), config.ignore().end()},
                         .train_on = config.train_on() == "all"    ? kAll
                                     : config.train_on() == "last" ? kLast
                                                                   : kAssistant,
                         .strict = config.has_strict() ? config.strict() : context.strict,
                         .pairs = context.pairs};
  std::vector<const google::protobuf::FieldDescriptor*> given;
  proto::Columns::GetReflection()->ListFields(config.columns(), &given);
  for (const auto* field : given)
    options.columns[std::string(field->name())] = proto::Columns::GetReflection()->GetString(config.columns(), field);
  return options;
}

}  // namespace

absl::StatusOr<TokenData> TokenData::Open(const proto::DataConfig& config, const std::vector<DataFile>& files,
                                          const TokenContext& context) {
  using enum Corpus::Kind;
  const bool bytes = config.tokenizer() == "bytes";
  const DataFormat::Kind kind = files[0].format->kind;
  TokenData data;
  data.config_ = config;
  const Corpus& corpus = data.corpus_ = {kind != DataFormat::Kind::kRecords ? kText
                                         : config.pack()                    ? kPacked
                                                                            : kExamples,
                                         files,
                                         bytes ? "" : context.tokenizer,
                                         config.chat_template(),
                                         ExampleOptionsOf(config, context),
                                         context.date};
  if (kind != DataFormat::Kind::kRecords && context.pairs)
    return BadInput(files[0].path.string(), ": is read as ", files[0].format->name,
                    ", but train.objective: dpo needs records of pairs");
  if (kind != DataFormat::Kind::kRecords && config.has_columns())
    return BadInput(files[0].path.string(), ": is read as ", files[0].format->name,
                    ", which has no columns for data.columns; set data.format");
  if (kind == DataFormat::Kind::kTokens ||
      (kind == DataFormat::Kind::kText && bytes && std::ranges::none_of(files, &DataFile::needs_decoding))) {
    SLUICE_ASSIGN_OR_RETURN(data.stream_, TokenStream::Open(files, context.vocabulary_size));
    return data;
  }
  const std::filesystem::path home = GetEnv("SLUICE_CACHE").value_or(CacheHome() / "sluice");
  SLUICE_ASSIGN_OR_RETURN(data.cache_,
                          TokenCache::Open(corpus, config.has_cache() ? config.cache() : (home / "tokens").string()));
  const TokenCache::Summary& summary = data.cache_.summary();
  if (summary.largest >= context.vocabulary_size) {
    return BadInput(summary.largest_place.In(files[summary.largest_file].path), ": token ", summary.largest,
                    " is outside the model's vocabulary of ", context.vocabulary_size);
  }
  if (corpus.kind != kExamples) {
    SLUICE_ASSIGN_OR_RETURN(data.stream_, TokenStream::Of(data.cache_, context.vocabulary_size));
  }
  return data;
}

int64_t TokenData::DefaultSequenceLength(int64_t limit) const {
  return std::clamp<int64_t>(stream_ ? std::min(stream_->size() - 1, kLongestByDefault) : cache_.summary().longest, 1,
                             limit);
}

std::string TokenData::Fingerprint() const {
  constexpr int kGaps = 255;
  uint64_t hash = 0;
  if (!stream_) {
    const int64_t examples = cache_.summary().examples;
    for (int i = 0; i <= kGaps && examples > 0; ++i) {
      for (const int32_t number : ExampleAt(cache_, (examples - 1) * i / kGaps)) hash = HashNumber(hash, number);
      cache_.file().Release();
    }
    return absl::StrCat(Count(examples, "example"), " of ", cache_.summary().numbers / 2, " tokens with hash ",
                        absl::Hex(hash));
  }
  std::vector<int64_t> stretch(std::min<int64_t>(stream_->size(), 1024));
  for (int i = 0; i <= kGaps; ++i) {
    stream_->Read((stream_->size() - std::ssize(stretch)) * i / kGaps, stretch).IgnoreError();
    for (const int64_t token : stretch) hash = HashNumber(hash, token);
  }
  return absl::StrCat(stream_->size(), " tokens with hash ", absl::Hex(hash));
}

absl::StatusOr<Dataset> TokenData::Cut(int64_t length, std::vector<std::string>& notes) const {
  notes.insert(notes.end(), remarks().notes.begin(), remarks().notes.end());
  if (!stream_) return CutExamples(length, notes);
  if (stream_->size() <= length) {
    return BadInput(config_.path(), ": holds ", Count(stream_->size(), "token"), ", but one sequence of length ",
                    length, " needs ", length + 1);
  }
  return Dataset{(stream_->size() - 1) / length, std::bind_front(ReadStream, *stream_, length),
                 [length](int64_t) { return SequenceSize{length, length}; }};
}

absl::StatusOr<Dataset> TokenData::CutExamples(int64_t length, std::vector<std::string>& notes) const {
  const TokenCache::Summary& summary = cache_.summary();
  const std::string& path = config_.path();
  if (summary.examples == 0) return BadInput(path, ": holds no example with anything to train on");
  const int each = corpus_.options.pairs ? 2 : 1;
  const int64_t samples = summary.examples / each;
  int64_t too_long = 0;
  int64_t emptied = 0;
  std::vector<int64_t> dropped;
  std::string first;
  for (int64_t index = 0; summary.longest > length && index < samples; ++index) {
    if (index % (1 << 16) == 0) cache_.file().Release();
    const TokenCache::Entry& entry = cache_.entries()[index * each];
    const auto tokens = static_cast<int64_t>(
        std::max(ExampleAt(cache_, index * each).size(), ExampleAt(cache_, index * each + each - 1).size()) / 2);
    if (tokens <= length) continue;
    if (too_long++ == 0)
      first = absl::StrCat(entry.place.In(corpus_.files[entry.file].path), ": has ", tokens, " tokens");
    if (config_.drop_overlong()) dropped.push_back(index);
    emptied += entry.first_trained >= length || config_.drop_overlong() ? 1 : 0;
  }
  const std::string share = absl::StrCat(too_long, " of ", Count(samples, each == 2 ? "pair" : "example"));
  if (too_long > 0 && !config_.truncate() && !config_.drop_overlong()) {
    return BadInput(
        first, ", but the sequence length is ", length, "; too long: ", share, ", up to ", summary.longest,
        " tokens. Raise data.sequence_length, or set data.drop_overlong or data.truncate, or for plain text data.pack");
  }
  if (emptied == samples)
    return BadInput(path, ": no example has anything to train on within ", Count(length, "token"));
  if (!dropped.empty()) {
    notes.push_back(absl::StrCat(path, ": dropped ", share, " for having more than ", length, " tokens"));
  } else if (too_long > 0) {
    notes.push_back(
        absl::StrCat(path, ": truncated ", share, " to ", length, " tokens",
                     emptied == 0 ? "" : absl::StrCat(", which leaves ", emptied, " with nothing to train on")));
  }
  if (summary.empty > 0)
    notes.push_back(absl::StrCat(path, ": left out ", Count(summary.empty, "line"), " with nothing to train on"));
  return Without(
      {samples, std::bind_front(ReadExamples, cache_, length), std::bind_front(SizeOfExample, cache_, length), each},
      std::move(dropped));
}

}  // namespace sluice
