#include "sluice/data/dataset.h"

#include <algorithm>

#include "ATen/ops/empty.h"
#include "ATen/ops/full.h"
#include "ATen/ops/zeros.h"
#include "sluice/base/hash.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/data/data_files.h"
#include "sluice/data/example.h"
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
  const int64_t start = index == 0 ? 0 : cache.records()[index - 1].end;
  return cache.numbers().subspan(start, cache.records()[index].end - start);
}

// Returns the number of input tokens of an example truncated to `length`. The last token is only a target.
int64_t InputsOf(const TokenCache& cache, int64_t index, int64_t length) {
  return std::min<int64_t>(std::ssize(ExampleAt(cache, index)) / 2, length) - 1;
}

SequenceSize SizeOfExample(const TokenCache& cache, int64_t length, int64_t index) {
  const std::span<const int32_t> numbers = ExampleAt(cache, index);
  const int64_t count = InputsOf(cache, index, length);
  return {count, count - std::ranges::count(numbers.subspan(numbers.size() / 2 + 1, count), kIgnoredTarget)};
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

}  // namespace

absl::StatusOr<TokenData> TokenData::Open(const proto::DataConfig& config, const std::filesystem::path& path,
                                          const std::filesystem::path& tokenizer, int64_t vocabulary_size) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<DataFile> files, FindDataFiles(path, config.format()));
  TokenData data;
  data.path_ = path;
  const bool bytes = config.tokenizer() == "bytes";
  const bool lines = files[0].format->kind == DataFormat::Kind::kRecords;
  const bool raw = bytes && (config.format() == "text" || std::ranges::none_of(files, &DataFile::needs_decoding));
  if (!lines && (files[0].format->kind == DataFormat::Kind::kTokens || raw)) {
    SLUICE_ASSIGN_OR_RETURN(data.stream_, TokenStream::Open(files, vocabulary_size));
    return data;
  }
  using enum Corpus::Kind;
  Corpus& corpus = data.corpus_;
  corpus = {!lines          ? kText
            : config.pack() ? kPacked
                            : kExamples,
            files, bytes ? "" : tokenizer, config.chat_template()};
  const std::filesystem::path home = GetEnv("SLUICE_CACHE").value_or(CacheHome() / "sluice");
  SLUICE_ASSIGN_OR_RETURN(data.cache_,
                          TokenCache::Open(corpus, config.has_cache() ? config.cache() : (home / "tokens").string()));
  const TokenCache::Summary& summary = data.cache_.summary();
  if (summary.largest >= vocabulary_size) {
    return BadInput(corpus.files[summary.largest_file].path.string(),
                    lines ? absl::StrCat(":", summary.largest_line) : "", ": token ", summary.largest,
                    " is outside the model's vocabulary of ", vocabulary_size);
  }
  if (corpus.kind != kExamples) data.stream_ = TokenStream::Of(data.cache_, vocabulary_size);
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

absl::StatusOr<Dataset> TokenData::Cut(int64_t length, bool truncate) const {
  if (!stream_) return CutExamples(length, truncate);
  if (stream_->size() <= length) {
    return BadInput(path_.string(), ": holds ", Count(stream_->size(), "token"), ", but one sequence of length ",
                    length, " needs ", length + 1);
  }
  return Dataset{(stream_->size() - 1) / length, std::bind_front(ReadStream, *stream_, length),
                 [length](int64_t) { return SequenceSize{length, length}; }};
}

absl::StatusOr<Dataset> TokenData::CutExamples(int64_t length, bool truncate) const {
  const TokenCache::Summary& summary = cache_.summary();
  if (summary.examples == 0) return BadInput(path_.string(), ": holds no example with anything to train on");
  int64_t too_long = 0;
  int64_t emptied = 0;
  std::string first;
  for (int64_t index = 0; summary.longest > length && index < summary.examples; ++index) {
    const TokenCache::Record& record = cache_.records()[index];
    const int64_t tokens = std::ssize(ExampleAt(cache_, index)) / 2;
    if (tokens > length && too_long++ == 0)
      first = absl::StrCat(corpus_.files[record.file].path.string(), ":", record.line, ": has ", tokens, " tokens");
    emptied += record.first_trained >= length ? 1 : 0;
  }
  const std::string share = absl::StrCat(too_long, " of ", Count(summary.examples, "example"));
  if (too_long > 0 && !truncate) {
    return BadInput(first, ", but the sequence length is ", length, "; too long: ", share, ", up to ", summary.longest,
                    " tokens. Raise data.sequence_length, or set data.truncate, or for plain text data.pack");
  }
  if (emptied == summary.examples)
    return BadInput(path_.string(), ": no example has anything to train on within ", Count(length, "token"));
  Dataset dataset{summary.examples, std::bind_front(ReadExamples, cache_, length),
                  std::bind_front(SizeOfExample, cache_, length)};
  if (too_long > 0) {
    dataset.notes.push_back(
        absl::StrCat(path_.string(), ": truncated ", share, " to ", length, " tokens",
                     emptied == 0 ? "" : absl::StrCat(", which leaves ", emptied, " with nothing to train on")));
  }
  if (summary.empty > 0)
    dataset.notes.push_back(
        absl::StrCat(path_.string(), ": left out ", Count(summary.empty, "line"), " with nothing to train on"));
  return dataset;
}

}  // namespace sluice
