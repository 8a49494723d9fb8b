#include "sluice/trainer/job_data.h"

#include <algorithm>
#include <cmath>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/time/clock.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/checkpoint/series.h"
#include "sluice/comm/sharding/shard_spec.h"
#include "sluice/data/token_data.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// Returns the trainer.json of the newest checkpoint in the output folder. The checkpoint is verified later, once the
// ranks have met, but the data must be read before that.
std::optional<Json> PeekAtCheckpoint(const proto::Config& config) {
  if (!config.has_output()) return std::nullopt;
  const CheckpointSeries series(fs::path(config.output()) / "checkpoints");
  for (const int64_t step : series.Steps().value_or(std::vector<int64_t>())) {
    if (absl::StatusOr<Json> saved = ReadJsonObject(series.PathOf(step) / "files" / "trainer.json"); saved.ok())
      return *std::move(saved);
  }
  return std::nullopt;
}

// Returns the settings of each source of the training data.
absl::StatusOr<std::vector<proto::DataConfig>> SourcesOf(const LoadedConfig& config) {
  const proto::DataConfig& data = config.values.data();
  if (data.truncate() && data.drop_overlong())
    return config.Refuse("data.drop_overlong", "cannot be used with data.truncate");
  if (data.has_path() && !data.mix().empty()) return config.Refuse("data.mix", "cannot be used with data.path");
  std::vector<proto::DataConfig> sources(data.has_path() ? 1 : 0, data);
  for (const proto::MixSource& given : data.mix()) {
    if (!given.has_path()) return config.Refuse("data.mix", "needs a path for each source");
    proto::DataConfig& source = sources.emplace_back(data);
    source.set_path(given.path());
    if (given.has_format()) source.set_format(given.format());
    if (given.has_columns()) *source.mutable_columns() = given.columns();
  }
  return sources;
}

void NoteOverlap(const std::vector<TokenData>& trained, const std::vector<TokenData>& held_out, JobData& data) {
  std::error_code ignored;
  std::set<fs::path> paths;
  for (const TokenData& source : trained) {
    for (const DataFile& file : source.files()) paths.insert(canonical(file.path, ignored));
  }
  for (const TokenData& source : held_out) {
    const auto shared = std::ranges::find_if(
        source.files(), [&](const DataFile& file) { return paths.contains(canonical(file.path, ignored)); });
    if (shared != source.files().end())
      data.warnings.push_back(shared->path.string() +
                              " is in both data.path and eval.path, so it is trained on and not held out");
  }
}

// Sets the data's samples from those of each source and any that are held out already. eval.fraction takes its share of
// each source.
absl::Status Assemble(const LoadedConfig& config, std::vector<Dataset> parts, std::vector<Dataset> held_out,
                      JobData& data) {
  const proto::EvalConfig& eval = config.values.eval();
  for (Dataset& part : parts) {
    if (!eval.has_fraction() || part.samples == 0) continue;
    const auto count =
        static_cast<int64_t>(std::max(1.0, std::round(eval.fraction() * static_cast<double>(part.samples))));
    if (count >= part.samples)
      return config.Refuse("eval.fraction",
                           absl::StrCat("leaves none of ", Count(part.samples, "sample"), " to train on"));
    std::tie(part, held_out.emplace_back()) =
        HoldOut(part, count, eval.has_seed() ? std::optional(eval.seed()) : std::nullopt);
  }
  for (size_t i = 0; const proto::MixSource& source : config.values.data().mix())
    data.mix.push_back({parts[i++].samples, source.has_weight() ? source.weight() : 1});
  data.training = Concatenate(parts);
  data.held_out = Concatenate(held_out);
  const int64_t all = data.held_out.samples;
  const bool lone_every = eval.has_every() && !eval.has_prompts();
  if (all == 0 && !eval.has_path() && !eval.has_fraction() && (lone_every || eval.has_samples()))
    return config.Refuse(lone_every ? "eval.every" : "eval.samples", "needs eval.path or eval.fraction");
  if (!eval.has_samples() || eval.samples() >= all) return absl::OkStatus();
  const bool spreads = eval.has_seed() || held_out.size() > 1;
  data.held_out = Select(data.held_out, eval.samples(), [spreads, all, count = eval.samples()](int64_t index) {
    return spreads ? EvenPart(all, count, index).start : index;
  });
  return absl::OkStatus();
}

void Describe(const TokenData& source, JobData& data) {
  const TokenCache::Remarks& remarks = source.remarks();
  data.has_examples = data.has_examples || source.has_examples();
  data.has_chats = data.has_chats || remarks.has_chats;
  data.stops.insert(remarks.stops.begin(), remarks.stops.end());
  data.changed_since_0_1 = data.changed_since_0_1 || remarks.changed_since_0_1;
  if (!remarks.date.empty()) data.template_date = remarks.date;
  data.fingerprint =
      absl::StrCat(data.fingerprint.value_or(""), data.fingerprint ? ", and " : "", source.Fingerprint());
  data.checksum = absl::StrCat(data.checksum.value_or("checksum"), " ", absl::Hex(source.Checksum()));
}

}  // namespace

absl::StatusOr<JobData> JobData::Open(LoadedConfig& config, const Model& model) {
  TokenContext context{model.tokenizer_folder, model.vocabulary_size,
                       absl::ToCivilDay(absl::Now(), absl::LocalTimeZone())};
  std::optional<Json> saved = PeekAtCheckpoint(config.values);
  const bool began_with_0_1 = saved && (*saved)[kDefaultResidualKey] != "bf16";
  context.strict = !began_with_0_1;
  context.pairs = config.values.train().objective() == "dpo";
  if (absl::CivilDay date; saved && (*saved)[kTemplateDateKey].is_string() &&
                           absl::ParseCivilTime((*saved)[kTemplateDateKey].get<std::string>(), &date))
    context.date = date;

  std::vector<TokenData> trained;
  std::vector<TokenData> held_out;
  const auto open = [&](const proto::DataConfig& source, Split split, std::vector<TokenData>& opened) {
    SLUICE_ASSIGN_OR_RETURN(const std::vector<DataFile> files, FindDataFiles(source.path(), source.format(), split));
    if (files.empty()) return absl::OkStatus();
    SLUICE_ASSIGN_OR_RETURN(opened.emplace_back(), TokenData::Open(source, files, context));
    return absl::OkStatus();
  };
  const proto::EvalConfig& eval = config.values.eval();
  SLUICE_ASSIGN_OR_RETURN(const std::vector<proto::DataConfig> sources, SourcesOf(config));
  for (const proto::DataConfig& source : sources) {
    SLUICE_RETURN_IF_ERROR(open(source, began_with_0_1 ? Split::kAll : Split::kTrain, trained));
    if (!began_with_0_1 && !eval.has_path() && !eval.has_fraction())
      SLUICE_RETURN_IF_ERROR(open(source, Split::kValidation, held_out));
  }
  if (proto::DataConfig source = config.values.data(); eval.has_path() && !sources.empty()) {
    source.set_path(eval.path());
    SLUICE_RETURN_IF_ERROR(open(source, Split::kHeldOut, held_out));
  }

  const int64_t limit = model.max_sequence_length;
  int64_t natural = sources.empty() ? std::min(limit, kLongestByDefault) : 1;
  for (const TokenData& source : trained) natural = std::max(natural, source.DefaultSequenceLength(limit));
  for (const TokenData& source : held_out)
    natural = std::max(natural, source.has_examples() ? source.DefaultSequenceLength(limit) : 1);
  proto::DataConfig& settings = *config.values.mutable_data();
  if (!settings.has_sequence_length()) settings.set_sequence_length(static_cast<int>(natural));
  const int64_t length = settings.sequence_length();
  if (length > limit)
    return config.Refuse("data.sequence_length",
                         absl::StrCat("is ", length, ", but ", model.limiter, " allows at most ", limit));

  JobData data;
  data.began_padded = saved && (*saved)[kDefaultPaddingKey] != "none";
  std::vector<Dataset> parts;
  std::vector<Dataset> held_out_parts;
  for (const TokenData& source : trained) {
    SLUICE_ASSIGN_OR_RETURN(parts.emplace_back(), source.Cut(length, data.warnings));
    Describe(source, data);
  }
  for (const TokenData& source : held_out) {
    SLUICE_ASSIGN_OR_RETURN(held_out_parts.emplace_back(), source.Cut(length, data.warnings));
  }
  NoteOverlap(trained, held_out, data);
  SLUICE_RETURN_IF_ERROR(Assemble(config, std::move(parts), std::move(held_out_parts), data));
  // A plan without data must count with pairs too.
  data.training.sequences_per_sample = context.pairs ? 2 : 1;
  return data;
}

absl::StatusOr<JobData> JobData::Of(const LoadedConfig& config, const Dataset& samples) {
  JobData data;
  data.fingerprint = Count(samples.samples, "sample");
  SLUICE_RETURN_IF_ERROR(Assemble(config, {samples}, {}, data));
  return data;
}

}  // namespace sluice
