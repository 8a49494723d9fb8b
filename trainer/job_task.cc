#include "sluice/trainer/job_task.h"

#include <memory>
#include <ranges>
#include <set>
#include <utility>

#include "c10/util/accumulate.h"
#include "sluice/base/hash.h"
#include "sluice/base/hub_name.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/weights.h"
#include "sluice/models/hf/folder.h"
#include "sluice/models/objectives.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/text/chat/chat_tokenizer.h"
#include "sluice/trainer/example_check.h"
#include "sluice/trainer/export/chat_files.h"
#include "sluice/trainer/lora_settings.h"
#include "sluice/trainer/weight_loader.h"

namespace sluice {
namespace {

using Needs = JobTask::Needs;

constexpr double kDefaultBeta = 0.1;

void NoteUnused(const proto::ModelConfig& model, const std::vector<std::string>& unused, JobTask& task) {
  if (unused.empty()) return;
  task.warnings.push_back(absl::StrCat(model.has_name() ? "the model" : "config.json", " has no place for ",
                                       Count(std::ssize(unused), "tensor"), " in ", model.path(), ", such as ",
                                       unused[0], "; they are neither trained nor exported"));
}

void Attach(JobData data, JobTask& task) {
  task.samples = data.training.samples;
  task.read = data.training.read;
  task.identity.data = data.fingerprint;
  task.identity.data_checksum = data.checksum;
  task.warnings.insert(task.warnings.end(), data.warnings.begin(), data.warnings.end());
  task.data = std::move(data);
}

// Gives a language model's task its tokenised data, and fills in data.sequence_length. `limiter` names, for messages,
// what sets the maximum sequence length.
absl::Status AttachTokens(LoadedConfig& config, Needs needs, const std::string& limiter, JobTask& task) {
  if (needs == Needs::kWeightsAndData && !config.values.data().has_path() && config.values.data().mix().empty())
    return config.Refuse("data.path", "is required: a file, a folder or a glob");
  const JobData::Model model{task.tokenizer_folder, task.vocabulary_size, task.max_sequence_length, limiter};
  absl::StatusOr<JobData> data = JobData::Open(config, model);
  if (!data.ok() && needs == Needs::kShapes) {
    task.warnings.push_back(absl::StrCat("planning without the data: ", data.status().message()));
    config.values.mutable_data()->clear_path();
    config.values.mutable_data()->clear_mix();
    config.values.clear_eval();
    data = JobData::Open(config, model);
  }
  SLUICE_RETURN_IF_ERROR(data.status());
  Attach(*std::move(data), task);
  task.sequence_length = config.values.data().sequence_length();
  if (task.check) return absl::OkStatus();
  task.check = [vocabulary = task.vocabulary_size, limit = task.max_sequence_length, weights = task.takes_weights](
                   const Microbatch& given, bool) {
    if (given.target.isTuple() && !weights) return BadInput("this model's loss takes no weights");
    return CheckTokens(given.input, given.target, vocabulary, limit);
  };
  return absl::OkStatus();
}

// A base model that is fine-tuned to chat must also stop at the end of its turn.
absl::Status ExportStopTokens(const proto::DataConfig& data, JobTask& task) {
  if ((!task.data.has_examples && !task.data.has_chats) || data.tokenizer() == "bytes") return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const TemplateSources templates, ReadTemplates(task.tokenizer_folder, data.chat_template()));
  if (templates.empty()) return absl::OkStatus();
  // Data that is tokenised already may come with a tokenizer that Sluice cannot read.
  const absl::StatusOr<ChatTokenizer> tokenizer = ChatTokenizer::Open(task.tokenizer_folder, data.chat_template());
  if (!tokenizer.ok()) return absl::OkStatus();
  std::set<int32_t> stops = task.data.stops;
  if (const std::optional<int32_t> end = tokenizer->EndOfTurn()) stops.insert(*end);
  SLUICE_RETURN_IF_ERROR(AddStopTokens(stops, task.model_export.files));
  return task.data.has_chats || data.has_chat_template()
             ? SetEosToEndOfTurn(*tokenizer, templates, task.model_export.files)
             : absl::OkStatus();
}

// Refuses what a model that trains through `transformers` cannot do.
absl::Status RefuseNativeSettings(const LoadedConfig& config) {
  const proto::Config& values = config.values;
  for (const auto& [key, set] : {std::pair("model.quantize", values.model().quantize() == "nf4"),
                                 std::pair("parallel.tensor", values.parallel().tensor() > 1),
                                 std::pair("parallel.expert", values.parallel().expert() > 1),
                                 std::pair("train.router_loss", values.train().has_router_loss()),
                                 std::pair("data.padding", values.data().padding() == "none"),
                                 std::pair("train.fp32_residual", values.train().fp32_residual())}) {
    if (set) return config.Refuse(key, "is for the built-in models, and this one trains through transformers");
  }
  return absl::OkStatus();
}

absl::StatusOr<JobTask> OpenFolder(LoadedConfig& config, Needs needs) {
  proto::ModelConfig& model = *config.values.mutable_model();
  const bool dpo = config.values.train().objective() == "dpo";
  if (dpo) model.set_dropout(0);
  const std::optional<double> dropout = model.has_dropout() ? std::optional(model.dropout()) : std::nullopt;
  const HfFolder::Options options{model.init() == "pretrained" && needs != Needs::kShapes, dropout,
                                  model.implementation(), config.values.train().precision(), model.trust_remote_code()};
  std::optional<Adapter> start;
  if (config.values.lora().has_path()) {
    if (model.init() == "random")
      return config.Refuse("lora.path", "needs pretrained weights, but model.init is random");
    SLUICE_ASSIGN_OR_RETURN(start, Adapter::Open(config.values.lora().path(), model.path(), options));
    if (!model.has_path())
      model.set_path(IsHubName(start->lora().base, ".") ? start->lora().base : start->base().path().string());
  }
  if (!model.has_path()) return config.Refuse("model.path", "is required: a Hugging Face folder");
  SLUICE_ASSIGN_OR_RETURN(const HfFolder folder, start ? start->base() : HfFolder::Open(model.path(), options));
  JobTask task;
  task.takes_weights = true;
  task.foreign = folder.model().foreign.has_value();
  if (task.foreign) {
    SLUICE_RETURN_IF_ERROR(RefuseNativeSettings(config));
  } else {
    task.respects_documents = true;
    task.shape = folder.model().shape;
    task.work = folder.model().work;
  }
  task.vocabulary_size = folder.model().vocabulary_size;
  task.max_sequence_length = folder.model().max_sequence_length;
  task.tokenizer_folder = start ? start->TokenizerFolder() : folder.path();
  SLUICE_ASSIGN_OR_RETURN(const std::optional<Lora> lora, ResolveLora(config, folder, start));
  SLUICE_RETURN_IF_ERROR(AttachTokens(config, needs, model.path() + "/config.json", task));
  task.model = folder.model().make(task.sequence_length, lora);
  if (dpo && task.foreign && !task.model.auxiliary_losses.empty())
    return config.Refuse("train.objective",
                         "dpo has no balancing loss for a model that trains through transformers; turn off "
                         "output_router_logits in its config.json");
  if (dpo) UsePreferenceLoss(task.model, config.values.dpo().has_beta() ? config.values.dpo().beta() : kDefaultBeta);
  if (needs == Needs::kWeights) AllowClippedLoss(task.model);
  if (needs == Needs::kWeightsAndData && config.values.eval().has_prompts()) {
    std::set<int32_t> stops = folder.EosTokenIds();
    stops.insert(task.data.stops.begin(), task.data.stops.end());
    SLUICE_ASSIGN_OR_RETURN(EvalPrompts prompts,
                            EvalPrompts::Open(config, task.model, task.tokenizer_folder, task.data.has_chats, stops));
    task.prompts = std::make_shared<const EvalPrompts>(std::move(prompts));
  }
  for (const Parameter& parameter : lora && !task.foreign ? task.model.DeclaredParameters() : std::deque<Parameter>()) {
    // A lookup is no matmul, and the head's own matmul is counted already.
    const std::string& name = parameter.spec.name;
    if (task.work && parameter.spec.trainable && !name.ends_with(Lora::kEmbeddingA) && !name.ends_with(Lora::kSaved))
      task.work->adapter_weights += c10::multiply_integers(parameter.spec.shape);
  }
  SLUICE_ASSIGN_OR_RETURN(task.model_export,
                          ModelExport::Of(folder, task.tokenizer_folder, config.values.data().chat_template()));
  task.model_export.lora = lora;
  task.model_export.merged = config.values.lora().export_() == "merged";
  SLUICE_RETURN_IF_ERROR(ExportStopTokens(config.values.data(), task));
  if (task.model_export.base) task.load = WeightLoader(task.model_export.base, start, config.values.train().seed());
  if (lora && model.init() == "random" && needs != Needs::kShapes)
    task.warnings.emplace_back("model.init is random, so the adapter will be of no use with any saved model");
  task.identity.adapter =
      lora ? absl::StrCat("of rank ", lora->rank, " and alpha ", lora->alpha,
                          lora->quantized ? " on weights in NF4" : "",
                          start ? absl::StrCat(", from weights with hash ", absl::Hex(start->Fingerprint())) : "")
           : "none";
  task.identity.initial_weights =
      folder.weights() == nullptr ? "random"
                                  : absl::StrCat("weights with hash ", absl::Hex(task.model_export.base_fingerprint));
  task.identity.model_config = absl::StrCat("hash ", absl::Hex(HashText(0, folder.config_text())));
  NoteUnused(model, folder.unused_weights(), task);
  return task;
}

absl::Status AttachOwnData(const LoadedConfig& config, Needs needs, JobTask& task) {
  const proto::DataConfig& data = config.values.data();
  for (const auto& [key, set] :
       {std::pair("data.format", data.format() != "auto"), std::pair("data.tokenizer", data.tokenizer() != "auto"),
        std::pair("data.sequence_length", data.has_sequence_length()), std::pair("data.truncate", data.truncate()),
        std::pair("data.pack", data.pack()), std::pair("data.chat_template", data.has_chat_template()),
        std::pair("data.drop_overlong", data.drop_overlong()), std::pair("data.columns", data.has_columns()),
        std::pair("data.ignore", !data.ignore().empty()), std::pair("data.train_on", data.has_train_on()),
        std::pair("data.mix", !data.mix().empty()), std::pair("eval.path", config.values.eval().has_path())}) {
    if (set) return config.Refuse(key, "is for a model that takes tokens");
  }
  if (!task.read || task.samples < 1) {
    task.samples = 0;
    if (needs != Needs::kWeights)
      return config.Refuse("model.name", "names a model that has no data; give it Task::read, or run with --serve");
    return task.check ? absl::OkStatus()
                      : config.Refuse("model.name", "names a model that sets neither Task::read nor Task::check");
  }
  const auto read = [own = task.read](std::span<const int64_t> samples) {
    return CatchExceptions([&] { return own(samples); });
  };
  SLUICE_ASSIGN_OR_RETURN(JobData samples,
                          JobData::Of(config, {task.samples, read, [](int64_t) { return SequenceSize{.tokens = 1}; }}));
  Attach(std::move(samples), task);
  if (task.check) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const Microbatch example, task.read(std::vector<int64_t>{0}));
  task.check = std::bind_front(CheckLikeExample, example);
  return absl::OkStatus();
}

absl::StatusOr<JobTask> OpenRegistered(LoadedConfig& config, Needs needs, const TaskFactory& make) {
  const proto::ModelConfig& model = config.values.model();
  if (model.has_dropout()) return config.Refuse("model.dropout", "is for the built-in models");
  if (model.quantize() == "nf4") return config.Refuse("model.quantize", "is for the built-in models");
  if (config.values.eval().has_prompts()) return config.Refuse("eval.prompts", "is for a Hugging Face model");
  if (config.values.train().objective() == "dpo")
    return config.Refuse("train.objective", "dpo is for a Hugging Face model");
  if (const proto::LoraConfig& lora = config.values.lora(); lora.has_rank() || lora.has_path())
    return config.Refuse(lora.has_rank() ? "lora.rank" : "lora.path", "is for the built-in models");
  const TaskSettings settings{model.path(), config.values.data().path(),
                              static_cast<uint64_t>(config.values.train().seed())};
  JobTask task;
  SLUICE_ASSIGN_OR_RETURN(static_cast<Task&>(task), CatchExceptions([&] { return make(settings); }));
  if (!task.read && task.vocabulary_size > 0) {
    std::error_code ignored;
    task.tokenizer_folder =
        is_directory(settings.model_path, ignored) ? settings.model_path : absolute(config.file, ignored).parent_path();
    if (task.max_sequence_length < 1) task.max_sequence_length = INT32_MAX;
    SLUICE_RETURN_IF_ERROR(AttachTokens(config, needs, "the model", task));
  } else {
    SLUICE_RETURN_IF_ERROR(AttachOwnData(config, needs, task));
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

absl::StatusOr<JobTask> OpenNamed(LoadedConfig& config, Needs needs) {
  const std::map<std::string, TaskFactory>& registered = internal::RegisteredModels();
  proto::ModelConfig& model = *config.values.mutable_model();
  if (!model.has_name() && !model.has_path() && !config.values.lora().has_path() && registered.size() == 1)
    model.set_name(registered.begin()->first);
  if (!model.has_name()) return CatchExceptions([&] { return OpenFolder(config, needs); });
  if (registered.contains(model.name())) return OpenRegistered(config, needs, registered.at(model.name()));
  const auto names = std::views::keys(registered);
  return config.Refuse("model.name",
                       absl::StrCat("is \"", model.name(), "\", which this program has not registered; ",
                                    registered.empty() ? "for a Hugging Face folder, set only model.path"
                                                       : Suggest(model.name(), {names.begin(), names.end()})));
}

}  // namespace

absl::StatusOr<JobTask> JobTask::Open(LoadedConfig& config, Needs needs) {
  SLUICE_ASSIGN_OR_RETURN(JobTask task, OpenNamed(config, needs));
  const proto::ModelConfig& model = config.values.model();
  if (config.values.train().has_router_loss()) {
    const auto term = task.model.auxiliary_losses.find(kRouterLoss);
    if (term == task.model.auxiliary_losses.end())
      return config.Refuse("train.router_loss", "is for a model with experts");
    term->second.coefficient = config.values.train().router_loss();
  }
  task.identity.model = model.has_name() ? model.name()
                        : task.foreign   ? "a Hugging Face folder, through transformers"
                                         : "a Hugging Face folder";
  task.model_export.dtype = ExportDtype(model.export_dtype());
  task.uses_model_export = !task.save;
  if (task.uses_model_export) {
    task.save = [plan = task.model_export](Pipeline& pipeline, const std::filesystem::path& to) {
      return plan.Write(pipeline, to);
    };
  }
  return task;
}

}  // namespace sluice
