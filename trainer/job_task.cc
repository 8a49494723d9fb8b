#include "sluice/trainer/job_task.h"

#include <algorithm>
#include <ranges>

#include "ATen/ops/empty.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/exceptions.h"
#include "sluice/engine/weights.h"
#include "sluice/models/hf_folder.h"
#include "sluice/trainer/likeness.h"
#include "sluice/trainer/tokens.h"

namespace sluice {
namespace {

constexpr int64_t kDefaultMaxSequenceLength = 1024;

// Tells corpora apart without reading them whole, by stretches from the start to the end.
std::string Fingerprint(const Tokens& tokens) {
  constexpr int kGaps = 255;
  std::vector<int64_t> stretch(std::min<int64_t>(tokens.size(), 1024));
  uint64_t hash = 0;
  for (int i = 0; i <= kGaps; ++i) {
    tokens.Read((tokens.size() - std::ssize(stretch)) * i / kGaps, stretch).IgnoreError();
    for (const int64_t token : stretch) hash = HashNumber(hash, token);
  }
  return absl::StrCat(tokens.size(), " tokens with hash ", absl::Hex(hash));
}

absl::StatusOr<Microbatch> ReadTokens(const Tokens& tokens, int64_t length, std::span<const int64_t> samples) {
  const at::Tensor rows = at::empty({std::ssize(samples), length + 1}, at::kLong);
  for (int64_t row = 0; row < std::ssize(samples); ++row) {
    SLUICE_RETURN_IF_ERROR(tokens.Read(samples[row] * length,
                                       std::span(rows.mutable_data_ptr<int64_t>() + row * (length + 1), length + 1)));
  }
  return Microbatch{rows.narrow(1, 0, length), rows.narrow(1, 1, length)};
}

// `limiter` is what sets the longest sequence.
absl::Status AttachTokens(LoadedConfig& config, bool needs_data, const std::string& limiter, JobTask& task) {
  proto::DataConfig& data = *config.values.mutable_data();
  if (needs_data && !data.has_path()) return config.Refuse("data.path", "is required: a file, a folder or a glob");
  std::optional<Tokens> tokens;
  int64_t longest = std::min(task.max_sequence_length, kDefaultMaxSequenceLength);
  if (data.has_path()) {
    SLUICE_ASSIGN_OR_RETURN(tokens, Tokens::Open(config, task.vocabulary_size));
    longest = std::clamp<int64_t>(tokens->size() - 1, 1, longest);
  }
  if (!data.has_sequence_length()) data.set_sequence_length(static_cast<int>(longest));
  const int64_t length = task.sequence_length = data.sequence_length();
  if (length > task.max_sequence_length) {
    return config.Refuse("data.sequence_length",
                         absl::StrCat("is ", length, ", but ", limiter, " allows at most ", task.max_sequence_length));
  }
  if (!task.check) {
    task.check = [vocabulary = task.vocabulary_size, limit = task.max_sequence_length, weights = task.takes_weights](
                     const Microbatch& given, bool) {
      if (given.target.isTuple() && !weights) return BadInput("this model's loss takes no weights");
      return CheckTokens(given.input, given.target, vocabulary, limit);
    };
  }
  if (!tokens) return absl::OkStatus();
  task.samples = (tokens->size() - 1) / length;
  if (task.samples < 1) {
    return BadInput(data.path(), ": holds ", Count(tokens->size(), "token"), ", but one sequence of length ", length,
                    " needs ", length + 1);
  }
  task.read = std::bind_front(ReadTokens, *tokens, length);
  task.facts.emplace_back("the data", Fingerprint(*tokens));
  return absl::OkStatus();
}

absl::StatusOr<JobTask> OpenFolder(LoadedConfig& config, bool needs_data) {
  const proto::ModelConfig& model = config.values.model();
  if (!model.has_path()) return config.Refuse("model.path", "is required: a Hugging Face folder");
  const std::optional<double> dropout = model.has_dropout() ? std::optional(model.dropout()) : std::nullopt;
  SLUICE_ASSIGN_OR_RETURN(const HfFolder folder, HfFolder::Open(model.path(), {model.init() == "pretrained", dropout}));
  JobTask task;
  task.takes_weights = true;
  task.vocabulary_size = folder.model().vocabulary_size;
  task.max_sequence_length = folder.model().max_sequence_length;
  SLUICE_RETURN_IF_ERROR(AttachTokens(config, needs_data, model.path() + "/config.json", task));
  task.model = folder.model().make(task.sequence_length);
  if (const std::shared_ptr<const HfWeights>& weights = folder.weights()) {
    task.load = [weights](const ParameterInfo& info, const at::Tensor& destination) {
      return weights->CopyTo(info.name, destination);
    };
  }
  task.model_export = {folder.ExportFiles(), folder.source_dtypes()};
  task.facts.emplace_back("the model's start",
                          folder.weights() == nullptr
                              ? "random"
                              : absl::StrCat("weights with hash ", absl::Hex(folder.weights()->Fingerprint())));
  task.facts.emplace_back("the model's config.json",
                          absl::StrCat("hash ", absl::Hex(HashText(0, folder.config_text()))));
  task.unused_weights = folder.unused_weights();
  return task;
}

absl::Status AttachOwnData(const LoadedConfig& config, bool needs_data, JobTask& task) {
  const proto::DataConfig& data = config.values.data();
  for (const auto& [key, set] :
       {std::pair("data.format", data.format() != "auto"), std::pair("data.tokenizer", data.tokenizer() != "auto"),
        std::pair("data.sequence_length", data.has_sequence_length())}) {
    if (set) return config.Refuse(key, "is for a model that takes tokens");
  }
  if (!task.read || task.samples < 1) {
    task.samples = 0;
    if (needs_data) return config.Refuse("model.name", "names a model without data, which can only be served");
    return task.check ? absl::OkStatus() : config.Refuse("model.name", "names a model with neither data nor a check");
  }
  task.read = [read = task.read](std::span<const int64_t> samples) {
    return CatchExceptions([&] { return read(samples); });
  };
  task.facts.emplace_back("the data", Count(task.samples, "sample"));
  if (task.check) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const Microbatch example, task.read(std::vector<int64_t>{0}));
  task.check = std::bind_front(CheckLikeness, example);
  return absl::OkStatus();
}

absl::StatusOr<JobTask> OpenRegistered(LoadedConfig& config, bool needs_data, const TaskFactory& make) {
  const proto::ModelConfig& model = config.values.model();
  if (model.has_dropout()) return config.Refuse("model.dropout", "is for the built-in models");
  const TaskSettings settings{model.path(), config.values.data().path(),
                              static_cast<uint64_t>(config.values.train().seed())};
  JobTask task;
  SLUICE_ASSIGN_OR_RETURN(static_cast<Task&>(task), CatchExceptions([&] { return make(settings); }));
  if (!task.read && task.vocabulary_size > 0) {
    if (task.max_sequence_length < 1) task.max_sequence_length = INT32_MAX;
    SLUICE_RETURN_IF_ERROR(AttachTokens(config, needs_data, "the model", task));
  } else {
    SLUICE_RETURN_IF_ERROR(AttachOwnData(config, needs_data, task));
  }
  if (model.init() == "random") {
    task.load = nullptr;
  } else if (!task.load && model.has_path()) {
    std::error_code ignored;
    const std::filesystem::path& path = settings.model_path;
    LoadReport report;
    SLUICE_ASSIGN_OR_RETURN(task.load,
                            OpenWeights(is_directory(path, ignored) ? path / kWeightsFile : path, task.model, report));
    task.unused_weights = report.unused;
  }
  return task;
}

absl::StatusOr<JobTask> OpenNamed(LoadedConfig& config, bool needs_data) {
  const std::map<std::string, TaskFactory>& registered = internal::RegisteredModels();
  proto::ModelConfig& model = *config.values.mutable_model();
  if (!model.has_name() && !model.has_path() && registered.size() == 1) model.set_name(registered.begin()->first);
  if (!model.has_name()) return OpenFolder(config, needs_data);
  if (registered.contains(model.name())) return OpenRegistered(config, needs_data, registered.at(model.name()));
  const auto names = std::views::keys(registered);
  return config.Refuse("model.name",
                       absl::StrCat("is \"", model.name(), "\", which this program has not registered; ",
                                    registered.empty() ? "for a Hugging Face folder, set only model.path"
                                                       : Suggest(model.name(), {names.begin(), names.end()})));
}

}  // namespace

absl::StatusOr<JobTask> JobTask::Open(LoadedConfig& config, bool needs_data) {
  SLUICE_ASSIGN_OR_RETURN(JobTask task, OpenNamed(config, needs_data));
  const proto::ModelConfig& model = config.values.model();
  task.facts.emplace_back("the model", model.has_name() ? model.name() : "a Hugging Face folder");
  task.model_export.dtype = ExportDtype(model.export_dtype());
  if (!task.save) {
    task.save = [plan = task.model_export](Pipeline& pipeline, const std::filesystem::path& to) {
      return plan.Write(pipeline, to);
    };
  }
  return task;
}

}  // namespace sluice
