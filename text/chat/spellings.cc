#include "sluice/text/chat/spellings.h"

#include <algorithm>
#include <exception>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "sluice/base/ordered_json.h"
#include "sluice/text/jinja/printing.h"

namespace sluice {
namespace {

// Each of these respells one message, and returns whether that changed it.
using Respelling = std::function<bool(OrderedJson& message)>;

bool JoinParts(OrderedJson& message) {
  const OrderedJson& parts = At(message, "content");
  const auto is_text = [](const OrderedJson& part) { return At(part, "text").is_string(); };
  if (!parts.is_array() || !std::ranges::all_of(parts, is_text)) return false;
  std::string text;
  for (const OrderedJson& part : parts) text += part["text"].get_ref<const std::string&>();
  message["content"] = std::move(text);
  return true;
}

std::string Dumped(const OrderedJson& json) { return jinja::ToJson(jinja::FromJson(json), {}).bytes(); }

// A tool's result may be given as JSON.
bool DumpContent(OrderedJson& message) {
  if (!At(message, "content").is_structured()) return false;
  if (!JoinParts(message)) message["content"] = Dumped(message["content"]);
  return true;
}

bool ParseArguments(OrderedJson& function) {
  const OrderedJson& given = At(function, "arguments");
  if (!given.is_string()) return false;
  absl::StatusOr<OrderedJson> parsed =
      ParseOrderedJson(IsEmptyString(given) ? "{}" : given.get_ref<const std::string&>());
  if (!parsed.ok()) return false;
  function["arguments"] = *std::move(parsed);
  return true;
}

bool DumpArguments(OrderedJson& function) {
  if (!At(function, "arguments").is_structured()) return false;
  function["arguments"] = Dumped(function["arguments"]);
  return true;
}

bool Wrap(OrderedJson& call) {
  if (call.contains("function") && call.contains("type")) return false;
  if (!call.contains("function")) {
    OrderedJson function = {{"name", At(call, "name")}, {"arguments", At(call, "arguments")}};
    call.erase("name");
    call.erase("arguments");
    call["function"] = std::move(function);
  }
  call["type"] = "function";
  return true;
}

Respelling ForCalls(bool (*respell)(OrderedJson&), bool unwraps) {
  return [=](OrderedJson& message) {
    bool changed = false;
    if (!At(message, "tool_calls").is_array()) return changed;
    for (OrderedJson& call : message["tool_calls"]) {
      if (call.is_object() && respell(unwraps && At(call, "function").is_object() ? call["function"] : call))
        changed = true;
    }
    return changed;
  };
}

size_t FlawsOf(const absl::StatusOr<Rendering>& rendering) {
  return rendering.ok() ? rendering->findings().faults.size() + (rendering->quotes_structure() ? 1 : 0) : SIZE_MAX;
}

}  // namespace

absl::StatusOr<Rendering> RenderInBestSpelling(const Renderer& renderer, Chat& chat, bool add_generation_prompt) {
  absl::StatusOr<Rendering> best = Rendering::Of(renderer, chat, add_generation_prompt);
  if (FlawsOf(best) == 0) return best;
  // Each respelling is tried on each spelling so far.
  std::vector<Chat> spellings = {chat};
  for (const Respelling& respell : {Respelling(DumpContent), ForCalls(ParseArguments, true),
                                    ForCalls(DumpArguments, true), ForCalls(Wrap, false)}) {
    for (size_t i = 0, count = spellings.size(); i < count; ++i) {
      Chat other = spellings[i];
      try {
        if (std::ranges::count_if(other.messages, respell) == 0) continue;
      } catch (const std::exception&) {
        return best;
      }
      if (absl::StatusOr<Rendering> tried = Rendering::Of(renderer, other, add_generation_prompt);
          FlawsOf(tried) < FlawsOf(best)) {
        best = std::move(tried);
        chat = other;
        if (FlawsOf(best) == 0) return best;
      }
      spellings.push_back(std::move(other));
    }
  }
  return best;
}

}  // namespace sluice
