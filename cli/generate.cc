#include "sluice/cli/generate.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <iostream>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/cli/completions.h"
#include "sluice/cli/model_source.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/comm/join.h"
#include "sluice/engine/generation/request.h"
#include "sluice/engine/planner/planner.h"
#include "sluice/rpc/launch/launcher.h"
#include "sluice/runtime/cores.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/job_spec.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

// The keys of a config that apply to generation.
constexpr std::array<std::string_view, 9> kKeys = {"parallel.pipeline", "parallel.split",  "parallel.data",
                                                   "parallel.tensor",   "parallel.expert", "train.device",
                                                   "train.precision",   "train.threads",   "model.quantize"};

constexpr int kMaxRanks = 256;

// What the command line asks for, once it has been checked against the model.
struct Order {
  const GenerateFlags& flags;
  const proto::Config& config;
  at::DeviceType device;
  const ModelSource& source;
  PromptCodec codec;
  GenerateOptions options;
  std::vector<TextPrompt> prompts;
};

// Parses flags.arguments, and refuses the config keys that do not apply to generation.
absl::StatusOr<LoadedConfig> ReadSettings(const GenerateFlags& flags) {
  SLUICE_ASSIGN_OR_RETURN(LoadedConfig config, LoadSettings(flags.arguments));
  for (const auto& [key, origin] : config.origins) {
    if (std::ranges::count(kKeys, key) == 0)
      return config.Refuse(key, "does not apply to generate, which takes " + absl::StrJoin(kKeys, ", "));
  }
  if (!config.origins.contains("train.device")) config.values.mutable_train()->set_device(flags.device);
  proto::ParallelConfig& parallel = *config.values.mutable_parallel();
  if (!parallel.has_pipeline()) parallel.set_pipeline(std::max(1, parallel.split_size()));
  if (!parallel.has_data()) parallel.set_data(std::max(1, parallel.expert()));
  return config;
}

// Starts a worker for each rank, which runs this command again with --folder.
absl::Status StartWorkers(const GenerateFlags& flags, int ranks) {
  return InScratchFolder([&](const std::string& folder) {
    std::vector<std::string> command = {"generate",
                                        "--folder=" + folder,
                                        "--tokenizer=" + flags.tokenizer,
                                        "--device=" + flags.device,
                                        absl::StrCat("--max-tokens=", flags.max_tokens),
                                        absl::StrFormat("--temperature=%.17g", flags.temperature),
                                        absl::StrFormat("--top-p=%.17g", flags.top_p),
                                        absl::StrCat("--top-k=", flags.top_k),
                                        absl::StrCat("--samples=", flags.samples),
                                        absl::StrCat("--seed=", flags.seed)};
    for (const auto& [name, text] : {std::pair("--prompt=", flags.prompt), std::pair("--prompts=", flags.prompts),
                                     std::pair("--system=", flags.system)}) {
      if (!text.empty()) command.push_back(name + text);
    }
    for (const auto& [name, set] :
         {std::pair("--raw", flags.raw), std::pair("--chat", flags.chat), std::pair("--json", flags.json)}) {
      if (set) command.emplace_back(name);
    }
    for (const std::string& stop : flags.stops) command.push_back("--stop=" + stop);
    command.insert(command.end(), {"--", flags.model});
    command.insert(command.end(), flags.arguments.begin(), flags.arguments.end());
    return Supervise(command, ranks);
  });
}

absl::StatusOr<PromptCodec> OpenCodec(const GenerateFlags& flags, const ModelSource& source) {
  ChatTokenizer tokenizer = source.tokenizer.Clone();
  std::set<int32_t> stops = source.folder.EosTokenIds();
  for (const std::string& text : flags.stops) {
    SLUICE_ASSIGN_OR_RETURN(const Tokenizer::Encoding encoding,
                            tokenizer.tokenizer().Encode(text, {}, /*continues=*/true));
    if (encoding.ids.size() != 1)
      return BadInput("--stop takes one token, but \"", text, "\" is ", encoding.ids.size());
    stops.insert(encoding.ids[0]);
  }
  return PromptCodec::Open(std::move(tokenizer), {flags.raw, flags.system, std::move(stops)});
}

absl::Status ReadPrompts(Order& order) {
  const GenerateFlags& flags = order.flags;
  if (flags.chat && (!flags.prompts.empty() || flags.samples > 1 || flags.json))
    return BadInput("--chat cannot be used with --prompts, --samples or --json");
  if (flags.chat && !order.codec.chats()) return BadInput("--chat needs a model with a chat template, and no --raw");
  if (flags.prompts.empty()) {
    SLUICE_ASSIGN_OR_RETURN(order.prompts.emplace_back(flags.prompt).tokens, order.codec.EncodeText(flags.prompt));
  } else {
    if (!flags.prompt.empty()) return BadInput("give a prompt or --prompts, but not both");
    SLUICE_ASSIGN_OR_RETURN(order.prompts, order.codec.Read(flags.prompts));
  }
  const LanguageModel& model = order.source.folder.model();
  for (const TextPrompt& text : order.prompts) {
    const Prompt prompt{text.tokens, flags.samples};
    const absl::Status fits =
        GenerationRequest{{&prompt, 1}, order.options, {model.vocabulary_size, model.max_sequence_length}}.Check();
    if (!fits.ok()) return text.place.empty() ? fits : WithContext(fits, text.place);
  }
  return absl::OkStatus();
}

absl::StatusOr<Model> FrozenModel(const Order& order) {
  const LanguageModel& described = order.source.folder.model();
  int64_t longest = 0;
  for (const TextPrompt& prompt : order.prompts) longest = std::max(longest, std::ssize(prompt.tokens));
  const int64_t limit = described.max_sequence_length;
  Model model =
      described.make(std::min(limit, longest - 1 + std::min(limit, order.flags.max_tokens)), order.source.lora);
  if (!model.generation)
    return BadInput(order.flags.model,
                    ": this kind of model cannot generate on a pipeline, so generate from it with transformers");
  for (LayerSpec& layer : model.layers) layer.frozen = true;
  return model;
}

absl::Status Complete(const Order& order, Pipeline& pipeline) {
  const GenerateFlags& flags = order.flags;
  const Completer completer{pipeline, order.codec, order.options, order.source.folder.model().max_sequence_length};
  if (flags.chat) return completer.Converse(flags.prompt);
  if (flags.json || flags.samples > 1 || !flags.prompts.empty())
    return completer.PrintAll(order.prompts, flags.samples);
  if (pipeline.session().rank() == 0 && !order.codec.chats()) std::cout << flags.prompt;
  return completer.Stream(order.prompts[0].tokens, HashNumber(flags.seed, 0)).status();
}

absl::Status RunRank(const Order& order, const Model& model, PipelineOptions options, bool alone) {
  const proto::TrainConfig& train = order.config.train();
  SLUICE_ASSIGN_OR_RETURN(const Launch launch, alone ? Launch() : DetectLaunch());
  SLUICE_ASSIGN_OR_RETURN(const auto session, JoinJob({.launch = launch, .folder = order.flags.folder}));
  SLUICE_RETURN_IF_ERROR(
      TakeCores(*session, order.device, train.has_threads() ? std::optional(train.threads()) : std::nullopt));
  options.device = DeviceOfRank(order.device, session->local_rank());
  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, Pipeline::Create(*session, model, options));
  // A refusal is the same on all ranks.
  absl::Status outcome = Complete(order, *pipeline);
  if (!outcome.ok() && !absl::IsInvalidArgument(outcome)) return session->Fail(outcome);
  SLUICE_RETURN_IF_ERROR(session->Leave());
  return outcome;
}

absl::Status Run(const GenerateFlags& flags) {
  SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, ReadSettings(flags));
  const absl::StatusOr<at::DeviceType> device = ChooseDeviceType(config.values.train().device());
  if (!device.ok()) return BadInput("--device ", device.status().message());
  const std::string precision = ResolvePrecision(config.values.train().precision(), *device);
  const bool nf4 = config.values.model().quantize() == "nf4";
  SLUICE_ASSIGN_OR_RETURN(const ModelSource source,
                          ModelSource::Open(flags.model, {.precision = precision}, flags.tokenizer == "bytes", nf4));
  if (nf4 && (!source.lora || !source.lora->quantized || source.folder.model().foreign))
    return config.Refuse("model.quantize", "is for an adapter's folder of a built-in model");
  SLUICE_ASSIGN_OR_RETURN(PromptCodec codec, OpenCodec(flags, source));
  Order order{flags, config.values, *device, source, std::move(codec)};
  order.options = {flags.max_tokens,
                   flags.temperature,
                   flags.top_k,
                   flags.top_p,
                   order.codec.StopTokens(source.folder.model().vocabulary_size),
                   flags.seed};
  SLUICE_RETURN_IF_ERROR(ReadPrompts(order));
  SLUICE_ASSIGN_OR_RETURN(const Model model, FrozenModel(order));

  const proto::ParallelConfig& parallel = config.values.parallel();
  const PipelineOptions options{
      .layout = {.schedule = "1f1b", .split = {parallel.split().begin(), parallel.split().end()}},
      .microbatches = 1,
      .load = source.load,
      .data = parallel.data(),
      .tensor = parallel.tensor(),
      .precision = PrecisionNamed(precision),
      .expert = std::max(1, parallel.expert())};
  SLUICE_RETURN_IF_ERROR(
      CheckLayoutOptions(options.layout, static_cast<int>(model.layers.size()), parallel.pipeline(), 1));
  if (source.folder.model().foreign && parallel.tensor() > 1)
    return config.Refuse("parallel.tensor", "is for the built-in models");
  SLUICE_RETURN_IF_ERROR(CheckSharding(config, model));
  const int64_t ranks = int64_t{parallel.pipeline()} * parallel.data() * parallel.tensor();
  if (ranks > kMaxRanks) return BadInput("generate starts at most ", kMaxRanks, " workers, not ", ranks);
  if (ranks > 1 && flags.folder.empty()) return StartWorkers(flags, static_cast<int>(ranks));
  return RunRank(order, model, options, /*alone=*/ranks == 1);
}

}  // namespace

absl::Status Generate(GenerateFlags flags) {
  if (std::vector<std::string>& words = flags.arguments;
      flags.prompt.empty() && !words.empty() &&
      std::ranges::none_of(kKeys, [&](std::string_view key) { return words[0].starts_with(absl::StrCat(key, "=")); })) {
    flags.prompt = words[0];
    words.erase(words.begin());
  }
  if (flags.folder.empty()) SLUICE_RETURN_IF_ERROR(ModelSource::Resolve(flags.model, flags.tokenizer));
  return CatchExceptions([&] { return Run(flags); });
}

}  // namespace sluice
