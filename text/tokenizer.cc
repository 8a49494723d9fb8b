#include "sluice/text/tokenizer.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/text/added_tokens.h"
#include "sluice/text/bpe.h"
#include "sluice/text/pre_tokenizer.h"
#include "sluice/text/unicode.h"

namespace sluice {
namespace {

using Mark = Tokenizer::Mark;

constexpr size_t kMostCachedWords = 50'000;
constexpr size_t kLongestCachedWord = 64;
// A longer text is tokenized in pieces, since BPE needs some 35 bytes for each byte of a word.
constexpr size_t kPieceBytes = 1 << 18;

// A split is safe where no pre-tokenizer pattern in use matches across it: between a letter and a following space, CJK
// full stop or CJK comma, or between a lone line break and a following letter.
size_t SafeCut(std::string_view text) {
  for (size_t place = text.size() - std::min<size_t>(text.size(), 1); place > 1; --place) {
    const std::string_view before = text.substr(0, place);
    const std::string_view after = text.substr(place);
    if (after[0] == ' ' && after.size() > 1 && IsWordCharacter(LastCodePoint(before)) &&
        IsWordCharacter(FirstCodePoint(after.substr(1))))
      return place;
    if ((after.starts_with("。") || after.starts_with("，")) && IsWordCharacter(LastCodePoint(before))) return place;
    if (before.back() == '\n' && !IsSpace(LastCodePoint(before.substr(0, place - 1))) &&
        IsWordCharacter(FirstCodePoint(after)))
      return place;
  }
  return 0;
}

// Implements Tokenizer::FindCut(). In a text with no SafeCut(), it tries offsets that are far enough from the end for
// the rest not to matter, until the two sides give the ids of the whole. `encode` is told whether it has the second
// side.
size_t FindCutWith(std::string_view text, absl::FunctionRef<std::vector<int32_t>(std::string_view, bool)> encode) {
  constexpr size_t kMargin = 1024;
  constexpr size_t kOffsets = 512;
  if (const size_t cut = SafeCut(text); cut > text.size() / 2 || text.size() < 4 * kMargin) return cut;
  const std::vector<int32_t> whole = encode(text, false);
  int chances = 4;
  for (size_t cut = text.size() - kMargin; cut > text.size() - kMargin - kOffsets && chances > 0; --cut) {
    cut = CharacterStart(text, cut);
    const std::vector<int32_t> tail = encode(text.substr(cut), true);
    if (tail.size() > whole.size() || !std::ranges::equal(tail, std::span(whole).last(tail.size()))) continue;
    if (std::ranges::equal(encode(text.substr(0, cut), false), std::span(whole).first(whole.size() - tail.size())))
      return cut;
    --chances;
  }
  return 0;
}

// The parts of a BPE tokenizer that never change.
struct Vocabulary {
  struct Entry {
    std::string spelling;
    bool added;
    size_t decoded_size;
  };

  absl::Status Read(const Json& json) {
    SLUICE_ASSIGN_OR_RETURN(bpe, Bpe::Parse(json.at("model")));
    SLUICE_ASSIGN_OR_RETURN(splitter,
                            PreTokenizer::Parse(json.value("normalizer", Json()), json.value("pre_tokenizer", Json())));
    for (const auto& [token, id] : bpe.vocabulary()) entries[id] = {token, false, splitter.DecodedSize(token)};
    for (const Json& each : json.value("added_tokens", Json::array())) {
      AddedTokens::Token token{each.at("content"), each.at("id"), each.value("lstrip", false),
                               each.value("rstrip", false), each.value("single_word", false)};
      if (!added_ids.try_emplace(token.text, token.id).second) continue;
      entries[token.id] = {token.text, true, token.text.size()};
      const bool is_normalized = each.value("normalized", false);
      if (is_normalized) token.text = splitter.Normalized(token.text, Place::kStart);
      (is_normalized ? normalized : raw).Add(std::move(token));
    }
    return ReadProcessor(json.value("post_processor", Json()));
  }

  absl::Status ReadProcessor(const Json& json) {
    const std::string type = json.is_null() ? "ByteLevel" : json.at("type");
    if (type == "Sequence") {
      for (const Json& each : json.at("processors")) SLUICE_RETURN_IF_ERROR(ReadProcessor(each));
    } else if (type == "TemplateProcessing") {
      std::vector<int32_t>* side = &prefix;
      for (const Json& piece : json.at("single")) {
        if (piece.contains("Sequence")) {
          side = &suffix;
          continue;
        }
        for (const Json& id :
             json.at("special_tokens").at(piece.at("SpecialToken").at("id").get<std::string>()).at("ids"))
          side->push_back(id);
      }
    } else if (type != "ByteLevel") {
      return BadInput("its post-processor ", type, " is not supported");
    }
    return absl::OkStatus();
  }

  Bpe bpe;
  PreTokenizer splitter;
  // The added tokens that are matched before the normalizer runs, and those that are matched after it.
  AddedTokens raw;
  AddedTokens normalized;
  absl::flat_hash_map<std::string, int32_t> added_ids;
  absl::flat_hash_map<int32_t, Entry> entries;
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
};

class BpeTokenizer final : public Tokenizer {
 public:
  explicit BpeTokenizer(std::shared_ptr<const Vocabulary> vocabulary) : vocabulary_(std::move(vocabulary)) {}

  std::unique_ptr<Tokenizer> Clone() const override { return std::make_unique<BpeTokenizer>(vocabulary_); }

  size_t FindCut(std::string_view text, bool continues) override {
    return FindCutWith(text, [&](std::string_view side, bool second) {
      return Encode(side, {}, continues || second).value_or(Encoding()).ids;
    });
  }

  absl::StatusOr<Encoding> Encode(std::string_view text, std::span<const Mark> marks, bool continues) override {
    Encoding result;
    try {
      vocabulary_->raw.Cut(text, [&](std::string_view part, std::optional<int32_t> id) {
        const size_t start = part.data() - text.data();
        const size_t first = result.ids.size();
        const Place place = start > 0 ? Place::kAfterToken : continues ? Place::kWithin : Place::kStart;
        id ? result.ids.push_back(*id) : AppendInPieces(part, place, result.ids);
        std::vector<Mark> within;
        for (; !marks.empty() && marks[0].offset < start + part.size(); marks = marks.subspan(1))
          within.push_back({marks[0].offset - start, marks[0].rule});
        for (const size_t count :
             id ? CountInAdded(part, within) : CountInPlain(part, place, std::span(result.ids).subspan(first), within))
          result.marks.push_back(first + count);
      });
    } catch (const std::exception& error) {
      return BadInput(error.what());
    }
    result.marks.insert(result.marks.end(), marks.size(), result.ids.size());
    return result;
  }

  std::span<const int32_t> prefix() const override { return vocabulary_->prefix; }
  std::span<const int32_t> suffix() const override { return vocabulary_->suffix; }

  std::optional<int32_t> Find(const std::string& token) const override {
    return vocabulary_->added_ids.contains(token) ? vocabulary_->added_ids.at(token) : vocabulary_->bpe.Find(token);
  }

  bool IsAdded(int32_t id) const override {
    return vocabulary_->entries.contains(id) && vocabulary_->entries.at(id).added;
  }

  std::string Decode(int32_t id) const override {
    const auto found = vocabulary_->entries.find(id);
    if (found == vocabulary_->entries.end()) return "";
    return found->second.added ? found->second.spelling : vocabulary_->splitter.DecodeToken(found->second.spelling);
  }

 private:
  // `part` is an added token with any white space that it swallows, which does not count as the token's own.
  static std::vector<size_t> CountInAdded(std::string_view part, std::span<const Mark> marks) {
    std::vector<size_t> counts;
    for (const auto& [offset, rule] : marks) {
      const size_t bound = rule == Mark::Rule::kStartedBefore ? LeadingBytes(part, IsSpace) + 1
                                                              : part.size() - TrailingBytes(part, IsSpace);
      counts.push_back(offset > 0 && offset >= bound ? 1 : 0);
    }
    return counts;
  }

  std::vector<size_t> CountInPlain(std::string_view part, Place place, std::span<const int32_t> ids,
                                   std::span<const Mark> marks) {
    if (marks.empty()) return {};
    const auto size_of = [&](size_t index) {
      return static_cast<int64_t>(vocabulary_->entries.at(ids[index]).decoded_size);
    };
    // The tokens' sizes give their offsets, unless the normalizer did more than prepend a space.
    int64_t position = std::ssize(part);
    for (size_t i = 0; i < ids.size(); ++i) position -= size_of(i);
    const bool sizes_add_up = position == 0 || (position == -1 && Decode(ids[0]).starts_with(' '));
    std::vector<size_t> counts;
    for (size_t ended = 0; const auto& [offset, rule] : marks) {
      if (offset == 0) {
        counts.push_back(0);
      } else if (sizes_add_up && rule != Mark::Rule::kCommonPrefix) {
        while (ended < ids.size() && position + size_of(ended) <= static_cast<int64_t>(offset))
          position += size_of(ended++);
        counts.push_back(ended +
                         (rule == Mark::Rule::kStartedBefore && position < static_cast<int64_t>(offset) ? 1 : 0));
      } else {
        std::vector<int32_t> before;
        AppendInPieces(part.substr(0, offset), place, before);
        const size_t common = std::ranges::mismatch(ids, before).in1 - ids.begin();
        counts.push_back(
            std::min(ids.size(), common + (rule == Mark::Rule::kStartedBefore && common < before.size() ? 1 : 0)));
      }
    }
    return counts;
  }

  void AppendInPieces(std::string_view text, Place place, std::vector<int32_t>& ids) {
    const auto encode = [&](std::string_view side, bool second) {
      std::vector<int32_t> own;
      AppendPlain(side, second ? Place::kWithin : place, own);
      return own;
    };
    for (size_t cut = 0; text.size() > 2 * kPieceBytes &&
                         (cut = FindCutWith(text.substr(0, CharacterStart(text, kPieceBytes)), encode)) > 0;) {
      AppendPlain(text.substr(0, cut), std::exchange(place, Place::kWithin), ids);
      text.remove_prefix(cut);
    }
    AppendPlain(text, place, ids);
  }

  void AppendPlain(std::string_view text, Place place, std::vector<int32_t>& ids) {
    const std::string normal = vocabulary_->splitter.Normalized(text, place);
    vocabulary_->normalized.Cut(normal, [&](std::string_view part, std::optional<int32_t> id) {
      if (id) return ids.push_back(*id);
      vocabulary_->splitter.ForEachWord(part, part.data() == normal.data() ? place : Place::kAfterToken,
                                        [&](std::string_view word, Place) { AppendWord(word, ids); });
    });
  }

  void AppendWord(std::string_view word, std::vector<int32_t>& ids) {
    if (word.size() > kLongestCachedWord) return vocabulary_->bpe.Encode(word, ids);
    if (const auto found = words_.find(word); found != words_.end()) {
      ids.insert(ids.end(), found->second.begin(), found->second.end());
      return;
    }
    if (words_.size() >= kMostCachedWords) words_.erase(words_.begin(), words_.end());
    const int64_t first = std::ssize(ids);
    vocabulary_->bpe.Encode(word, ids);
    words_.try_emplace(word, ids.begin() + first, ids.end());
  }

  const std::shared_ptr<const Vocabulary> vocabulary_;
  absl::flat_hash_map<std::string, absl::InlinedVector<int32_t, 4>> words_;
};

class ByteTokenizer final : public Tokenizer {
 public:
  std::unique_ptr<Tokenizer> Clone() const override { return Bytes(); }
  size_t FindCut(std::string_view text, bool /*continues*/) override { return text.size(); }
  absl::StatusOr<Encoding> Encode(std::string_view text, std::span<const Mark> marks, bool /*continues*/) override {
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
    Encoding result{.ids = {bytes, bytes + text.size()}};
    for (const Mark& mark : marks) result.marks.push_back(mark.offset);
    return result;
  }
  std::optional<int32_t> Find(const std::string& /*token*/) const override { return std::nullopt; }
  bool IsAdded(int32_t /*id*/) const override { return false; }
  std::string Decode(int32_t id) const override { return std::string(id < 256 ? 1 : 0, static_cast<char>(id)); }
};

// The files of Llama 2 and Mistral prepend a space to the text after each special token. With `legacy: false`, the
// LlamaTokenizer class of `transformers` replaces that by a space at the very start.
void FollowLegacySetting(const Json& config, Json& tokenizer) {
  const Json kind = config.value("tokenizer_class", Json("Llama"));
  if (config.value("legacy", Json()) != false || !absl::StrContains(kind.dump(), "Llama") ||
      !absl::StrContains(tokenizer["normalizer"].dump(), R"("type":"Prepend")"))
    return;
  tokenizer["normalizer"] = nullptr;
  tokenizer["pre_tokenizer"] = {
      {"type", "Metaspace"},
      {"replacement", "\u2581"},
      {"split", false},
      {"prepend_scheme", config.value("add_prefix_space", Json()) == false ? "never" : "first"}};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Parse(std::string_view json, const Json& config) {
  SLUICE_ASSIGN_OR_RETURN(Json parsed, ParseJsonObject(json));
  const auto vocabulary = std::make_shared<Vocabulary>();
  try {
    for (const Json more = config.value("added_tokens_decoder", Json()); const auto& [id, token] : more.items())
      parsed["added_tokens"].emplace_back(token)["id"] = std::stoi(id);
    FollowLegacySetting(config, parsed);
    SLUICE_RETURN_IF_ERROR(vocabulary->Read(parsed));
  } catch (const std::exception& error) {
    return BadInput("malformed: ", error.what());
  }
  return std::make_unique<BpeTokenizer>(vocabulary);
}

std::unique_ptr<Tokenizer> Tokenizer::Bytes() { return std::make_unique<ByteTokenizer>(); }

}  // namespace sluice
