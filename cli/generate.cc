#include "sluice/cli/generate.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <iostream>
#include <optional>
#include <set>
#include <system_error>
#include <vector>

#include "ATen/CPUGeneratorImpl.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "sluice/base/hub_name.h"
#include "sluice/base/status.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/comm/join.h"
#include "sluice/engine/planner/planner.h"
#include "sluice/models/generate.h"
#include "sluice/models/hf/adapter.h"
#include "sluice/models/hf/folder.h"
#include "sluice/rpc/launch/launcher.h"
#include "sluice/runtime/cores.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/text/chat/chat_tokenizer.h"
#include "sluice/trainer/output_folder.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The keys of a config that apply to generation.
constexpr std::array<std::string_view, 5> kKeys = {"parallel.pipeline", "parallel.split", "train.device",
                                                   "train.precision", "train.threads"};

// If flags.model is a job's config file or output folder, replaces it by the job's exported model, and replaces a
// flags.tokenizer of "auto" by the job's data.tokenizer.
absl::Status FollowJob(GenerateFlags& flags) {
  std::error_code ignored;
  const fs::path given = flags.model;
  const bool is_output = exists(given / "config.yaml", ignored) && !exists(given / "config.json", ignored);
  if (!is_output && !is_regular_file(given, ignored)) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, LoadConfig(is_output ? given / "config.yaml" : given, {}));
  flags.model = (is_output ? given : OutputFolderOf(config)) / "model";
  if (flags.tokenizer == "auto") flags.tokenizer = config.values.data().tokenizer();
  if (exists(fs::path(flags.model), ignored)) return absl::OkStatus();
  return BadInput(flags.model,
                  ": the job has not written its model; use `sluice export` to make a model from a checkpoint");
}

absl::StatusOr<std::vector<int32_t>> Opening(const GenerateFlags& flags, const ChatTokenizer& chat_tokenizer,
                                             bool chats) {
  if (!chats && !flags.system.empty()) return BadInput("--system needs a model with a chat template, and no --raw");
  Chat chat;
  if (!flags.system.empty()) chat.messages.push_back({{"role", "system"}, {"content", flags.system}});
  chat.messages.push_back({{"role", "user"}, {"content", flags.prompt}});
  if (chats) return chat_tokenizer.EncodePrompt(std::move(chat), /*add_generation_prompt=*/true);
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, chat_tokenizer.EncodeText(flags.prompt));
  if (const std::optional<int32_t> end = chat_tokenizer.eos_token_id(); encoding.ids.empty() && end)
    encoding.ids = {*end};
  if (encoding.ids.empty()) return BadInput("the prompt is empty");
  return std::move(encoding.ids);
}

// Parses flags.arguments, and refuses the config keys that do not apply to generation.
absl::StatusOr<LoadedConfig> ReadSettings(const GenerateFlags& flags) {
  SLUICE_ASSIGN_OR_RETURN(LoadedConfig config, LoadSettings(flags.arguments));
  for (const auto& [key, origin] : config.origins) {
    if (std::ranges::count(kKeys, key) == 0)
      return config.Refuse(key, "does not apply to generate, which takes " + absl::StrJoin(kKeys, ", "));
  }
  if (!config.origins.contains("train.device")) config.values.mutable_train()->set_device(flags.device);
  return config;
}

// Starts a worker for each rank, which runs this command again with --folder.
absl::Status StartWorkers(const GenerateFlags& flags, int ranks) {
  return InScratchFolder([&](const std::string& folder) {
    std::vector<std::string> command = {"generate",
                                        "--folder",
                                        folder,
                                        "--tokenizer",
                                        flags.tokenizer,
                                        "--device",
                                        flags.device,
                                        absl::StrCat("--max-tokens=", flags.max_tokens),
                                        absl::StrFormat("--temperature=%.17g", flags.temperature),
                                        absl::StrFormat("--top-p=%.17g", flags.top_p),
                                        absl::StrCat("--seed=", flags.seed)};
    if (!flags.prompt.empty()) command.push_back("--prompt=" + flags.prompt);
    if (flags.raw) command.emplace_back("--raw");
    if (!flags.system.empty()) command.push_back("--system=" + flags.system);
    command.insert(command.end(), {"--", flags.model});
    command.insert(command.end(), flags.arguments.begin(), flags.arguments.end());
    return Supervise(command, ranks);
  });
}

absl::Status Sample(const GenerateFlags& flags, const HfFolder& folder, const std::optional<Adapter>& adapter,
                    const ChatTokenizer& chat_tokenizer) {
  const bool chats = chat_tokenizer.has_chat_template() && !flags.raw;
  SLUICE_ASSIGN_OR_RETURN(std::vector<int32_t> tokens, Opening(flags, chat_tokenizer, chats));
  const LanguageModel& model = folder.model();
  if (model.foreign) return BadInput(flags.model, ": is not a built-in model, so generate from it with transformers");
  const int64_t room = model.max_sequence_length - std::ssize(tokens) + 1;
  if (room < 1)
    return BadInput("the prompt has ", tokens.size(), " tokens, but the model takes at most ",
                    model.max_sequence_length);
  if (std::ranges::max(tokens) >= model.vocabulary_size)
    return BadInput("the prompt has a token outside the model's vocabulary");
  SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, ReadSettings(flags));
  const proto::TrainConfig& train = config.values.train();
  const proto::ParallelConfig& parallel = config.values.parallel();
  const absl::StatusOr<at::DeviceType> device = ChooseDeviceType(train.device());
  if (!device.ok()) return BadInput("--device ", device.status().message());
  Model frozen = model.make(std::ssize(tokens) - 1 + std::min(room, flags.max_tokens),
                            adapter ? std::optional(adapter->lora()) : std::nullopt);
  for (LayerSpec& layer : frozen.layers) layer.frozen = true;
  const int ranks = parallel.has_pipeline() ? parallel.pipeline() : std::max(1, parallel.split_size());
  const LayoutOptions layout{.schedule = "1f1b", .split = {parallel.split().begin(), parallel.split().end()}};
  SLUICE_RETURN_IF_ERROR(CheckLayoutOptions(layout, static_cast<int>(frozen.layers.size()), ranks, 1));
  if (ranks > 1 && flags.folder.empty()) return StartWorkers(flags, ranks);

  SLUICE_ASSIGN_OR_RETURN(const Launch launch, ranks > 1 ? DetectLaunch() : Launch());
  SLUICE_ASSIGN_OR_RETURN(const auto session, JoinJob({.launch = launch, .folder = flags.folder}));
  SLUICE_RETURN_IF_ERROR(
      TakeCores(*session, *device, train.has_threads() ? std::optional(train.threads()) : std::nullopt));
  const auto load = [&](const ParameterInfo& info, const at::Tensor& destination) {
    return adapter ? adapter->CopyTo(info.name, destination) : folder.weights()->CopyTo(info.name, destination);
  };
  const PipelineOptions options{.layout = layout,
                                .microbatches = 1,
                                .load = load,
                                .device = DeviceOfRank(*device, session->local_rank()),
                                .precision = PrecisionNamed(ResolvePrecision(train.precision(), *device))};
  SLUICE_ASSIGN_OR_RETURN(const auto pipeline, Pipeline::Create(*session, frozen, options));
  std::ostream nowhere(nullptr);
  std::ostream& out = session->rank() == 0 ? std::cout : nowhere;
  const at::Generator generator = at::detail::createCPUGenerator(flags.seed);
  std::set<int32_t> ends = folder.EosTokenIds();
  if (const std::optional<int32_t> end = chats ? chat_tokenizer.EndOfTurn() : std::nullopt) ends.insert(*end);
  if (!chats) out << flags.prompt;
  for (int64_t count = 0; count < std::min(room, flags.max_tokens); ++count) {
    SLUICE_ASSIGN_OR_RETURN(const int32_t next,
                            NextToken(*pipeline, 0, tokens, {flags.temperature, flags.top_p}, generator));
    tokens = {next};
    if (tokens[0] == chat_tokenizer.eos_token_id() || ends.contains(tokens[0])) break;
    const std::string piece = chat_tokenizer.tokenizer().Decode(tokens[0]);
    out << piece.substr(chats && count == 0 && piece.starts_with(' ') ? 1 : 0) << std::flush;
  }
  out << "\n" << std::flush;
  return session->Leave();
}

}  // namespace

absl::Status Generate(GenerateFlags flags) {
  if (std::vector<std::string>& words = flags.arguments;
      flags.prompt.empty() && !words.empty() &&
      std::ranges::none_of(kKeys, [&](std::string_view key) { return words[0].starts_with(absl::StrCat(key, "=")); })) {
    flags.prompt = words[0];
    words.erase(words.begin());
  }
  SLUICE_RETURN_IF_ERROR(FollowJob(flags));
  std::error_code ignored;
  std::optional<Adapter> adapter;
  if (exists(fs::path(flags.model) / Lora::kConfigFile, ignored)) {
    SLUICE_ASSIGN_OR_RETURN(adapter, Adapter::Open(flags.model));
  }
  SLUICE_ASSIGN_OR_RETURN(
      const HfFolder folder,
      adapter
          ? adapter->base()
          : HfFolder::Open(
                IsHubName(flags.model, ".") ? fs::path(flags.model) : absolute(fs::path(flags.model), ignored), {}));
  SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer chat_tokenizer,
                          ChatTokenizer::Open(flags.tokenizer == "bytes" ? fs::path()
                                              : adapter                  ? adapter->TokenizerFolder()
                                                                         : folder.path()));
  return CatchExceptions([&] { return Sample(flags, folder, adapter, chat_tokenizer); });
}

}  // namespace sluice
