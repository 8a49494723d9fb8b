#include "sluice/trainer/job_task.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "c10/util/accumulate.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/data/data_files.h"
#include "sluice/engine/weights.h"
#include "sluice/models/hf/folder.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/text/chat_tokenizer.h"
#include "sluice/trainer/example_check.h"

namespace sluice {
namespace {

void NoteUnused(const proto::ModelConfig& model, const std::vector<std::string>& unused, JobTask& task) {
  if (unused.empty()) return;
  task.warnings.push_back(absl::StrCat(model.has_name() ? "the model" : "config.json", " has no place for ",
                                       Count(std::ssize(unused), "tensor"), " in ", model.path(), ", such as ",
                                       unused[0], "; they are neither trained nor exported"));
}

absl::Status NoteOverlap(const proto::DataConfig& data, const std::string& held_out, JobTask& task) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<DataFile> trained, FindDataFiles(data.path(), data.format()));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<DataFile> others, FindDataFiles(held_out, data.format()));
  std::error_code ignored;
  std::set<std::filesystem::path> paths;
  for (const DataFile& file : trained) paths.insert(canonical(file.path, ignored));
  const auto shared =
      std::ranges::find_if(others, [&](const DataFile& file) { return paths.contains(canonical(file.path, ignored)); });
  if (shared != others.end()) {
    task.warnings.push_back(absl::StrCat(shared->path.string(),
                                         " is in both data.path and eval.path, so it is trained on and not held out"));
  }
  return absl::OkStatus();
}

// Gives a language model's task its tokenised data, and fills in data.sequence_length. `limiter` names, for messages,
// what sets the maximum sequence length.
absl::Status AttachTokens(LoadedConfig& config, bool needs_data, const std::string& limiter, JobTask& task) {
  proto::DataConfig& data = *config.values.mutable_data();
  if (needs_data && !data.has_path()) return config.Refuse("data.path", "is required: a file, a folder or a glob");
  // The first source is the training data, and the second is the held-out data.
  std::vector<TokenData> sources;
  for (const std::string& path : {data.path(), config.values.eval().path()}) {
    if (path.empty()) break;
    SLUICE_ASSIGN_OR_RETURN(sources.emplace_back(),
                            TokenData::Open(data, path, task.tokenizer_folder, task.vocabulary_size));
  }
  int64_t natural = sources.empty() ? std::min(task.max_sequence_length, kLongestByDefault)
                                    : sources[0].DefaultSequenceLength(task.max_sequence_length);
  if (sources.size() > 1 && sources[1].has_examples())
    natural = std::max(natural, sources[1].DefaultSequenceLength(task.max_sequence_length));
  if (!data.has_sequence_length()) data.set_sequence_length(static_cast<int>(natural));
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
  if (sources.empty()) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const Dataset trained, sources[0].Cut(length, data.truncate()));
  if (sources.size() > 1) {
    SLUICE_ASSIGN_OR_RETURN(task.held_out, sources[1].Cut(length, data.truncate()));
    SLUICE_RETURN_IF_ERROR(NoteOverlap(data, config.values.eval().path(), task));
  }
  task.samples = trained.samples;
  task.read = trained.read;
  task.size_of = trained.size_of;
  task.has_examples = sources[0].has_examples();
  for (const auto& notes : {trained.notes, task.held_out.notes})
    task.warnings.insert(task.warnings.end(), notes.begin(), notes.end());
  task.identity.data = sources[0].Fingerprint();
  return absl::OkStatus();
}

absl::Status HoldOut(const LoadedConfig& config, JobTask& task) {
  const proto::EvalConfig& eval = config.values.eval();
  if (eval.has_fraction() && task.samples > 0) {
    const auto count =
        static_cast<int64_t>(std::max(1.0, std::round(eval.fraction() * static_cast<double>(task.samples))));
    if (count >= task.samples)
      return config.Refuse("eval.fraction",
                           absl::StrCat("leaves none of ", Count(task.samples, "sample"), " to train on"));
    task.samples -= count;
    task.held_out = {count, [read = task.read, first = task.samples](std::span<const int64_t> samples) {
                       std::vector<int64_t> shifted(samples.begin(), samples.end());
                       for (int64_t& index : shifted) index += first;
                       return read(shifted);
                     }};
  }
  if (eval.has_samples()) task.held_out.samples = std::min(task.held_out.samples, eval.samples());
  return absl::OkStatus();
}

// Returns the job's LoRA settings, or nullopt if it has no adapter. Fills in the config's lora.targets and lora.alpha.
absl::StatusOr<std::optional<Lora>> ResolveLora(LoadedConfig& config, const HfFolder& folder) {
  if (!config.values.lora().has_rank()) return std::nullopt;
  if (folder.weights() == nullptr)
    return config.Refuse("lora.rank", "needs pretrained weights, but model.init is random");
  proto::LoraConfig& given = *config.values.mutable_lora();
  std::vector<std::string> modules;
  std::set<std::string> ends;
  for (const Parameter& parameter : folder.model().make(1, Lora()).DeclaredParameters()) {
    if (std::string_view name = parameter.spec.name; absl::ConsumeSuffix(&name, Lora::kA)) {
      modules.emplace_back(name);
      ends.emplace(name.substr(name.rfind('.') + 1));
    }
  }
  for (const std::string& target : given.targets()) {
    if (std::ranges::none_of(modules, std::bind_front(Lora::Matches, target)))
      return config.Refuse("lora.targets", absl::StrCat("has ", target, ", which is not a linear layer of this model; ",
                                                        Suggest(target, {ends.begin(), ends.end()})));
  }
  if (given.targets().empty()) given.mutable_targets()->Assign(ends.begin(), ends.end());
  if (!given.has_alpha()) given.set_alpha(2.0 * given.rank());
  // PEFT does not accept OWNER/NAME@REVISION as a base model, so the downloaded folder is recorded for such a name.
  const std::string& path = config.values.model().path();
  return Lora{given.rank(),
              given.alpha(),
              given.dropout(),
              {given.targets().begin(), given.targets().end()},
              absl::StrContains(path, '@') ? folder.path().string() : path,
              folder.model().transposed};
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
  task.tokenizer_folder = folder.path();
  SLUICE_ASSIGN_OR_RETURN(const std::optional<Lora> lora, ResolveLora(config, folder));
  SLUICE_RETURN_IF_ERROR(AttachTokens(config, needs_data, model.path() + "/config.json", task));
  task.model = folder.model().make(task.sequence_length, lora);
  task.work = folder.model().work;
  for (const Parameter& parameter : lora ? task.model.DeclaredParameters() : std::deque<Parameter>()) {
    if (parameter.spec.trainable) task.work->adapter_weights += c10::multiply_integers(parameter.spec.shape);
  }
  // A base model that is fine-tuned to chat must also stop at the end-of-turn tokens, so the export adds them as EOS.
  std::vector<int32_t> ends;
  if (const proto::DataConfig& data = config.values.data(); task.has_examples && data.tokenizer() != "bytes") {
    if (const absl::StatusOr<ChatTokenizer> chat_tokenizer = ChatTokenizer::Open(folder.path(), data.chat_template());
        chat_tokenizer.ok())
      ends = chat_tokenizer->EndsOfTurn();
  }
  task.model_export = {folder.ExportFiles(ends), folder.source_dtypes(), std::nullopt, lora,
                       config.values.lora().export_() == "merged"};
  if (const std::shared_ptr<const HfWeights>& weights = folder.weights()) {
    task.model_export.base_fingerprint = weights->Fingerprint();
    task.model_export.base_weights = weights;
    task.load = [weights, adapts = lora.has_value(), seed = config.values.train().seed()](
                    const ParameterInfo& info, const at::Tensor& destination) {
      if (!adapts || !info.trainable) return weights->CopyTo(info.name, destination);
      destination.copy_(info.FirstLocal()->InitialValue(seed));
      return absl::OkStatus();
    };
  }
  if (config.values.data().has_chat_template()) {
    SLUICE_ASSIGN_OR_RETURN(task.model_export.files["chat_template.jinja"],
                            ReadTemplate(config.values.data().chat_template()));
  }
  task.identity.adapter = lora ? absl::StrCat("of rank ", lora->rank, " and alpha ", lora->alpha) : "none";
  task.identity.initial_weights =
      folder.weights() == nullptr ? "random"
                                  : absl::StrCat("weights with hash ", absl::Hex(task.model_export.base_fingerprint));
  task.identity.model_config = absl::StrCat("hash ", absl::Hex(HashText(0, folder.config_text())));
  NoteUnused(model, folder.unused_weights(), task);
  return task;
}

absl::Status AttachOwnData(const LoadedConfig& config, bool needs_data, JobTask& task) {
  const proto::DataConfig& data = config.values.data();
  for (const auto& [key, set] :
       {std::pair("data.format", data.format() != "auto"), std::pair("data.tokenizer", data.tokenizer() != "auto"),
        std::pair("data.sequence_length", data.has_sequence_length()), std::pair("data.truncate", data.truncate()),
        std::pair("data.pack", data.pack()), std::pair("data.chat_template", data.has_chat_template()),
        std::pair("eval.path", config.values.eval().has_path())}) {
    if (set) return config.Refuse(key, "is for a model that takes tokens");
  }
  if (!task.read || task.samples < 1) {
    task.samples = 0;
    if (needs_data)
      return config.Refuse("model.name", "names a model that has no data; give it Task::read, or run with --serve");
    return task.check ? absl::OkStatus()
                      : config.Refuse("model.name", "names a model that sets neither Task::read nor Task::check");
  }
  task.read = [read = task.read](std::span<const int64_t> samples) {
    return CatchExceptions([&] { return read(samples); });
  };
  task.size_of = [](int64_t) { return SequenceSize{.tokens = 1}; };
  task.identity.data = Count(task.samples, "sample");
  if (task.check) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const Microbatch example, task.read(std::vector<int64_t>{0}));
  task.check = std::bind_front(CheckLikeExample, example);
  return absl::OkStatus();
}

absl::StatusOr<JobTask> OpenRegistered(LoadedConfig& config, bool needs_data, const TaskFactory& make) {
  const proto::ModelConfig& model = config.values.model();
  if (model.has_dropout()) return config.Refuse("model.dropout", "is for the built-in models");
  if (config.values.lora().has_rank()) return config.Refuse("lora.rank", "is for the built-in models");
  const TaskSettings settings{model.path(), config.values.data().path(),
                              static_cast<uint64_t>(config.values.train().seed())};
  JobTask task;
  SLUICE_ASSIGN_OR_RETURN(static_cast<Task&>(task), CatchExceptions([&] { return make(settings); }));
  if (!task.read && task.vocabulary_size > 0) {
    std::error_code ignored;
    task.tokenizer_folder =
        is_directory(settings.model_path, ignored) ? settings.model_path : absolute(config.file, ignored).parent_path();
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
    NoteUnused(model, report.unused, task);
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
  SLUICE_RETURN_IF_ERROR(HoldOut(config, task));
  const proto::ModelConfig& model = config.values.model();
  task.identity.model = model.has_name() ? model.name() : "a Hugging Face folder";
  task.model_export.dtype = ExportDtype(model.export_dtype());
  if (!task.save) {
    task.save = [plan = task.model_export](Pipeline& pipeline, const std::filesystem::path& to) {
      return plan.Write(pipeline, to);
    };
  }
  return task;
}

}  // namespace sluice
