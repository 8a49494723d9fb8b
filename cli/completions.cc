#include "sluice/cli/completions.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "absl/strings/ascii.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"

namespace sluice {
namespace {

// Returns, on all ranks, the next line of rank 0's input that is not blank, or nothing at the end of the input.
absl::StatusOr<std::optional<std::string>> NextMessage(Pipeline& pipeline) {
  Session& session = pipeline.session();
  std::optional<std::string> message;
  if (session.rank() == 0) session.Standby("the user's message");
  for (std::string line; session.rank() == 0 && !message;) {
    if (isatty(STDIN_FILENO) != 0) std::cout << "> " << std::flush;
    if (!std::getline(std::cin, line)) break;
    if (!absl::StripAsciiWhitespace(line).empty()) message = absl::StripTrailingAsciiWhitespace(line);
  }
  SLUICE_ASSIGN_OR_RETURN(const Value shared,
                          BroadcastValue(pipeline.groups().world->communicator(), "the user's message", message));
  return shared.toOptional<std::string>();
}

}  // namespace

absl::StatusOr<std::string> Completer::Stream(const std::vector<int32_t>& tokens, uint64_t seed) const {
  const bool prints = pipeline.session().rank() == 0;
  GenerateOptions own = options;
  own.on_token = [&, first = true](int64_t, int32_t token) mutable {
    if (prints && std::ranges::count(options.stop_tokens, token) == 0)
      std::cout << codec.Piece(token, std::exchange(first, false)) << std::flush;
  };
  const Prompt prompt{.tokens = tokens, .seed = seed};
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Completion> completions, pipeline.Generate({&prompt, 1}, own));
  if (prints) std::cout << "\n" << std::flush;
  return codec.Decode(completions[0]);
}

absl::Status Completer::PrintAll(std::span<const TextPrompt> prompts, int samples) const {
  // Results appear after each call, and a call has enough sequences for its last ones to waste little time.
  const int64_t wanted = 8 * options.max_running * pipeline.groups().data->size();
  for (size_t first = 0; first < prompts.size();) {
    std::vector<Prompt> some;
    for (int64_t tokens = 0, sequences = 0; first + some.size() < prompts.size() && sequences < wanted;) {
      const size_t index = first + some.size();
      tokens += std::ssize(prompts[index].tokens) + samples * std::min(options.max_tokens, max_positions);
      sequences += samples;
      if (!some.empty() && (tokens > GenerateOptions::kMaxTokens || sequences > GenerateOptions::kMaxSequences)) break;
      some.push_back({prompts[index].tokens, samples, HashNumber(options.seed, index)});
    }
    SLUICE_ASSIGN_OR_RETURN(const std::vector<Completion> completions, pipeline.Generate(some, options));
    for (size_t i = 0; pipeline.session().rank() == 0 && i < completions.size(); ++i) {
      const Completion& each = completions[i];
      std::cout << ToText(OrderedJson{{"prompt", prompts[first + i / samples].given},
                                      {"completion", codec.Decode(each)},
                                      {"stopped", each.stopped},
                                      {"tokens", each.tokens},
                                      {"log_probabilities", each.log_probabilities}})
                << "\n";
    }
    std::cout << std::flush;
    first += some.size();
  }
  return absl::OkStatus();
}

absl::Status Completer::Converse(std::string first) const {
  Chat chat;
  for (int turn = 0;; ++turn) {
    std::optional<std::string> message = std::exchange(first, {});
    if (message->empty()) {
      SLUICE_ASSIGN_OR_RETURN(message, NextMessage(pipeline));
    }
    if (!message) return absl::OkStatus();
    chat.messages.push_back({{"role", "user"}, {"content", *message}});
    SLUICE_ASSIGN_OR_RETURN(const std::vector<int32_t> tokens, codec.EncodeChat(chat));
    SLUICE_ASSIGN_OR_RETURN(const std::string answer, Stream(tokens, HashNumber(options.seed, turn)));
    // The round trip replaces any bytes that are not UTF-8.
    chat.messages.push_back({{"role", "assistant"}, {"content", OrderedJson::parse(ToText(OrderedJson(answer)))}});
  }
}

}  // namespace sluice
