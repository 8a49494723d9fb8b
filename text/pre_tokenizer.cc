#include "sluice/text/pre_tokenizer.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_replace.h"
#include "sluice/base/status.h"
#include "sluice/text/pattern.h"
#include "sluice/text/unicode.h"

namespace sluice {
namespace {

// GPT-2's pre-tokenizer pattern, which ByteLevel implies and tokenizer.json does not spell out.
constexpr char kByteLevelPattern[] = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// GPT-2's bytes_to_unicode table: a printable byte stands for itself, and the others take the characters from U+0100
// on.
const std::array<std::string, 256>& ByteSpellings() {
  static const std::array<std::string, 256> kSpellings = [] {
    std::array<std::string, 256> spellings;
    for (char32_t byte = 0, next = 0x100; byte < 256; ++byte)
      AppendUtf8((byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD) ? byte : next++, spellings[byte]);
    return spellings;
  }();
  return kSpellings;
}

}  // namespace

absl::StatusOr<PreTokenizer> PreTokenizer::Parse(const Json& normalizer, const Json& pre_tokenizer) {
  PreTokenizer splitter;
  if (!normalizer.is_null()) SLUICE_RETURN_IF_ERROR(splitter.AddNormalizer(normalizer));
  if (!pre_tokenizer.is_null()) SLUICE_RETURN_IF_ERROR(splitter.AddStep(pre_tokenizer));
  return splitter;
}

absl::Status PreTokenizer::AddNormalizer(const Json& json) {
  const std::string type = json.at("type");
  if (type == "Sequence") {
    for (const Json& each : json.at("normalizers")) SLUICE_RETURN_IF_ERROR(AddNormalizer(each));
  } else if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    normalizers_.emplace_back([type](std::string& text, Place) { text = Normalize(text, type); });
  } else if (type == "Prepend") {
    normalizers_.emplace_back([start = json.at("prepend").get<std::string>()](std::string& text, Place place) {
      if (!text.empty() && place != Place::kWithin) text.insert(0, start);
    });
  } else if (type == "Replace" && json.at("pattern").contains("String")) {
    normalizers_.emplace_back(
        [from = json["pattern"]["String"].get<std::string>(), to = json.at("content").get<std::string>()](
            std::string& text, Place) { absl::StrReplaceAll({{from, to}}, &text); });
  } else {
    return BadInput("its normalizer ", type, " is not supported");
  }
  return absl::OkStatus();
}

absl::Status PreTokenizer::AddSplit(const std::string& expression, bool literal, const std::string& behavior,
                                    bool invert) {
  SLUICE_ASSIGN_OR_RETURN(const Pattern pattern, Pattern::Compile(expression, literal));
  const bool removes = behavior == "Removed";
  const bool to_previous = behavior == "MergedWithPrevious";
  const bool to_next = behavior == "MergedWithNext";
  if (!removes && !to_previous && !to_next && behavior != "Isolated")
    return BadInput("its pre-tokenizer's behavior ", behavior, " is not supported");
  steps_.emplace_back([=](std::string_view text, Place place, const Visitor& next) {
    // The previous span, held back because the next span may still be merged into it.
    std::string_view held;
    bool held_matches = false;
    const auto release = [&] {
      if (!held.empty()) next(held, held.data() == text.data() ? place : Place::kAfterToken);
    };
    pattern.Cut(text, [&](std::string_view part, bool found) {
      const bool matches = found != invert;
      if (!held.empty() && (matches ? to_previous && !held_matches : to_next && held_matches)) {
        held = {held.data(), held.size() + part.size()};
      } else {
        release();
        held = removes && matches ? std::string_view() : part;
      }
      held_matches = matches;
    });
    release();
  });
  return absl::OkStatus();
}

absl::Status PreTokenizer::AddStep(const Json& json) {
  const std::string type = json.at("type");
  if (type == "Sequence") {
    for (const Json& each : json.at("pretokenizers")) SLUICE_RETURN_IF_ERROR(AddStep(each));
    return absl::OkStatus();
  }
  if (type == "Split") {
    const bool literal = json.at("pattern").contains("String");
    return AddSplit(json["pattern"].at(literal ? "String" : "Regex"), literal, json.at("behavior"),
                    json.value("invert", false));
  }
  if (type == "Digits")
    return AddSplit(json.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)", false, "Isolated");
  if (type == "Metaspace") {
    const std::string mark = json.at("replacement");
    const std::string scheme = json.value("prepend_scheme", json.value("add_prefix_space", true) ? "always" : "never");
    steps_.emplace_back([=](std::string_view text, Place place, const Visitor& next) {
      const std::string marked = absl::StrReplaceAll(text, {{" ", mark}});
      const bool prepends = scheme == "always" ? place != Place::kWithin : scheme == "first" && place == Place::kStart;
      next(prepends && !marked.starts_with(mark) ? mark + marked : marked, place);
    });
    return json.value("split", true) ? AddSplit(mark, true, "MergedWithNext") : absl::OkStatus();
  }
  if (type != "ByteLevel") return BadInput("its pre-tokenizer ", type, " is not supported");
  byte_level_ = true;
  if (json.value("add_prefix_space", true)) {
    steps_.emplace_back([](std::string_view text, Place place, const Visitor& next) {
      next(absl::StrCat(text.starts_with(' ') || place == Place::kWithin ? "" : " ", text), place);
    });
  }
  if (json.value("use_regex", true)) SLUICE_RETURN_IF_ERROR(AddSplit(kByteLevelPattern, false, "Isolated"));
  steps_.emplace_back([](std::string_view text, Place place, const Visitor& next) {
    std::string spelled;
    for (const char byte : text) spelled += ByteSpellings()[static_cast<uint8_t>(byte)];
    next(spelled, place);
  });
  return absl::OkStatus();
}

std::string PreTokenizer::Normalized(std::string_view text, Place place) const {
  std::string result(text);
  for (const auto& normalizer : normalizers_) normalizer(result, place);
  return result;
}

void PreTokenizer::Split(size_t step, std::string_view text, Place place, const Visitor& visit) const {
  if (text.empty()) return;
  if (step == steps_.size()) return visit(text, place);
  steps_[step](text, place, [&](std::string_view part, Place where) { Split(step + 1, part, where, visit); });
}

size_t PreTokenizer::DecodedSize(const std::string& token) const {
  return byte_level_ ? CountCharacters(token) : DecodeToken(token).size();
}

std::string PreTokenizer::DecodeToken(const std::string& token) const {
  if (!byte_level_) {
    uint32_t byte = 0;
    if (token.size() == 6 && token.starts_with("<0x") && absl::SimpleHexAtoi(token.substr(3, 2), &byte))
      return {static_cast<char>(byte)};
    return absl::StrReplaceAll(token, {{"\u2581", " "}});
  }
  std::string bytes;
  for (const std::string_view character : Characters(token)) {
    const auto* found = std::ranges::find(ByteSpellings(), character);
    if (found == ByteSpellings().end()) return token;
    bytes += static_cast<char>(found - ByteSpellings().begin());
  }
  return bytes;
}

}  // namespace sluice
