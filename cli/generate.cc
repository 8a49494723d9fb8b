#include "sluice/cli/generate.h"

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <optional>
#include <set>
#include <system_error>
#include <vector>

#include "ATen/CPUGeneratorImpl.h"
#include "sluice/base/hub_name.h"
#include "sluice/base/status.h"
#include "sluice/models/decoder.h"
#include "sluice/models/hf/adapter.h"
#include "sluice/models/hf/folder.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/text/chat_tokenizer.h"
#include "sluice/text/unicode.h"
#include "sluice/trainer/output_folder.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// From a job to its model, and its tokenizer.
absl::Status FollowJob(GenerateFlags& flags) {
  std::error_code ignored;
  const fs::path given = flags.model;
  const bool is_output = exists(given / "config.yaml", ignored) && !exists(given / "config.json", ignored);
  if (!is_output && !is_regular_file(given, ignored)) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, LoadConfig(is_output ? given / "config.yaml" : given, {}));
  flags.model = (is_output ? given : OutputFolderOf(config)) / "model";
  if (flags.tokenizer == "auto") flags.tokenizer = config.values.data().tokenizer();
  if (exists(fs::path(flags.model), ignored)) return absl::OkStatus();
  return BadInput(flags.model, ": the job has not written its model; `sluice export` makes one of a checkpoint");
}

absl::StatusOr<std::vector<int32_t>> Opening(const GenerateFlags& flags, const ChatTokenizer& language, bool chats) {
  if (ValidUtf8Length(flags.prompt) < flags.prompt.size() || ValidUtf8Length(flags.system) < flags.system.size())
    return BadInput("the prompt is not valid UTF-8");
  if (!chats && !flags.system.empty()) return BadInput("--system needs a model with a chat template, and no --raw");
  OrderedJson messages;
  if (!flags.system.empty()) messages.push_back({{"role", "system"}, {"content", flags.system}});
  messages.push_back({{"role", "user"}, {"content", flags.prompt}});
  SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, chats
                                                            ? language.EncodeChat(messages, nullptr, /*to_answer=*/true)
                                                            : language.EncodeText(flags.prompt));
  if (const std::optional<int32_t> end = language.end_token(); encoding.ids.empty() && end) encoding.ids = {*end};
  if (encoding.ids.empty()) return BadInput("the prompt is empty");
  return std::move(encoding.ids);
}

absl::Status Sample(const GenerateFlags& flags, const HfFolder& folder, const std::optional<Adapter>& adapter,
                    const ChatTokenizer& language) {
  const bool chats = language.has_chat() && !flags.raw;
  SLUICE_ASSIGN_OR_RETURN(std::vector<int32_t> tokens, Opening(flags, language, chats));
  const LanguageModel& model = folder.model();
  const int64_t room = model.max_sequence_length - std::ssize(tokens) + 1;
  if (room < 1)
    return BadInput("the prompt has ", tokens.size(), " tokens, but the model takes at most ",
                    model.max_sequence_length);
  if (std::ranges::max(tokens) >= model.vocabulary_size)
    return BadInput("the prompt has a token outside the model's vocabulary");
  const absl::StatusOr<at::DeviceType> device = ChooseDeviceType(flags.device);
  if (!device.ok()) return BadInput("--device ", device.status().message());

  Decoder decoder(model.make(1, std::nullopt), DeviceOfRank(*device, 0),
                  [&](const std::string& name, const at::Tensor& destination) {
                    ThrowIfError(folder.weights()->CopyTo(name, destination));
                    if (adapter) adapter->FoldInto(name, destination);
                  });
  const at::Generator generator = at::detail::createCPUGenerator(flags.seed);
  std::set<int32_t> ends = folder.EndTokens();
  for (const int32_t id : chats ? language.EndsOfTurn() : std::vector<int32_t>()) ends.insert(id);
  if (!chats) std::cout << flags.prompt;
  for (int64_t count = 0; count < std::min(room, flags.max_tokens); ++count) {
    tokens = {decoder.Next(tokens, {flags.temperature, flags.top_p}, generator)};
    if (tokens[0] == language.end_token() || ends.contains(tokens[0])) break;
    const std::string piece = language.tokenizer().Decode(tokens[0]);
    std::cout << piece.substr(chats && count == 0 && piece.starts_with(' ') ? 1 : 0) << std::flush;
  }
  std::cout << "\n";
  return absl::OkStatus();
}

}  // namespace

absl::Status Generate(GenerateFlags flags) {
  SLUICE_RETURN_IF_ERROR(FollowJob(flags));
  std::error_code ignored;
  std::optional<Adapter> adapter;
  if (exists(fs::path(flags.model) / Lora::kConfigFile, ignored)) {
    SLUICE_ASSIGN_OR_RETURN(adapter, Adapter::Open(flags.model));
  }
  const std::string name = adapter ? adapter->lora().base : flags.model;
  SLUICE_ASSIGN_OR_RETURN(
      const HfFolder folder,
      HfFolder::Open(IsHubName(name, ".") ? fs::path(name) : absolute(fs::path(name), ignored), {}));
  if (adapter) SLUICE_RETURN_IF_ERROR(adapter->Check(folder.model()));
  const bool own_tokenizer = adapter && exists(fs::path(flags.model) / "tokenizer.json", ignored);
  SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer language, ChatTokenizer::Open(flags.tokenizer == "bytes" ? fs::path()
                                                                            : own_tokenizer ? fs::path(flags.model)
                                                                                            : folder.path()));
  return CatchExceptions([&] { return Sample(flags, folder, adapter, language); });
}

}  // namespace sluice
