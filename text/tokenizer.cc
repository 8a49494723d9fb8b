#include "sluice/text/tokenizer.h"

#include <algorithm>
#include <array>
#include <exception>
#include <functional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/text/bpe.h"
#include "sluice/text/pre_tokenizer.h"
#include "sluice/text/unicode.h"

namespace sluice {
namespace {

constexpr size_t kMostCachedWords = 200'000;
constexpr size_t kLongestCachedWord = 64;

// The added_tokens of tokenizer.json, which are matched in the text before pre-tokenization and BPE. If several start
// at one position, the longest wins.
class AddedTokens {
 public:
  struct Token {
    std::string text;
    int32_t id = 0;
    bool strips_left = false;
    bool strips_right = false;
    bool whole_word = false;
  };

  void Add(Token token) {
    if (token.text.empty()) return;
    std::vector<Token>& list = by_first_byte_[static_cast<uint8_t>(token.text[0])];
    const auto place =
        std::ranges::find_if(list, [&](const Token& other) { return other.text.size() < token.text.size(); });
    list.insert(place, std::move(token));
  }

  // Splits `text`, and calls `visit` with each added token and its id, and with each span between them and no id.
  void Cut(std::string_view text, const std::function<void(std::string_view, std::optional<int32_t>)>& visit) const {
    size_t done = 0;
    for (size_t place = 0; place < text.size();) {
      const std::vector<Token>& list = by_first_byte_[static_cast<uint8_t>(text[place])];
      const auto token =
          std::ranges::find_if(list, [&](const Token& each) { return text.substr(place).starts_with(each.text); });
      if (token == list.end()) {
        ++place;
        continue;
      }
      size_t start = std::exchange(place, place + token->text.size());
      if (token->whole_word && ((start > 0 && IsWordCharacter(LastCodePoint(text.substr(0, start)))) ||
                                (place < text.size() && IsWordCharacter(FirstCodePoint(text.substr(place)))))) {
        continue;
      }
      if (token->strips_left) start -= TrailingBytes(text.substr(done, start - done), IsSpace);
      if (token->strips_right) place += LeadingBytes(text.substr(place), IsSpace);
      if (start > done) visit(text.substr(done, start - done), std::nullopt);
      visit(text.substr(start, place - start), token->id);
      done = place;
    }
    if (done < text.size()) visit(text.substr(done), std::nullopt);
  }

 private:
  std::array<std::vector<Token>, 256> by_first_byte_;
};

class BpeTokenizer final : public Tokenizer {
 public:
  absl::Status Read(const Json& json) {
    SLUICE_ASSIGN_OR_RETURN(bpe_, Bpe::Parse(json.at("model")));
    SLUICE_ASSIGN_OR_RETURN(splitter_,
                            PreTokenizer::Parse(json.value("normalizer", Json()), json.value("pre_tokenizer", Json())));
    for (const auto& [token, id] : bpe_.vocabulary()) spellings_[id] = {token, false};
    for (const Json& each : json.value("added_tokens", Json::array())) {
      AddedTokens::Token token{each.at("content"), each.at("id"), each.value("lstrip", false),
                               each.value("rstrip", false), each.value("single_word", false)};
      if (!added_ids_.try_emplace(token.text, token.id).second) continue;
      spellings_[token.id] = {token.text, true};
      const bool normalized = each.value("normalized", false);
      if (normalized) token.text = splitter_.Normalized(token.text, Place::kStart);
      (normalized ? normalized_ : raw_).Add(std::move(token));
    }
    return ReadProcessor(json.value("post_processor", Json()));
  }

  absl::StatusOr<Encoding> Encode(std::string_view text, std::span<const size_t> marks, bool continues) override {
    Encoding result;
    try {
      raw_.Cut(text, [&](std::string_view part, std::optional<int32_t> id) {
        const size_t start = part.data() - text.data();
        const Place place = start > 0 ? Place::kAfterToken : continues ? Place::kWithin : Place::kStart;
        const std::vector<int32_t> ids = id ? std::vector{*id} : EncodePlain(part, place);
        for (; !marks.empty() && marks[0] < start + part.size(); marks = marks.subspan(1)) {
          const std::vector<int32_t> before =
              id ? std::vector<int32_t>() : EncodePlain(part.substr(0, marks[0] - start), place);
          result.marks.push_back(result.ids.size() + (std::ranges::mismatch(ids, before).in1 - ids.begin()));
        }
        result.ids.insert(result.ids.end(), ids.begin(), ids.end());
      });
    } catch (const std::exception& error) {
      return BadInput(error.what());
    }
    result.marks.insert(result.marks.end(), marks.size(), result.ids.size());
    return result;
  }

  std::span<const int32_t> prefix() const override { return prefix_; }
  std::span<const int32_t> suffix() const override { return suffix_; }

  std::optional<int32_t> Find(const std::string& token) const override {
    return added_ids_.contains(token) ? added_ids_.at(token) : bpe_.Find(token);
  }

  std::string Decode(int32_t id) const override {
    const auto found = spellings_.find(id);
    if (found == spellings_.end()) return "";
    const auto& [spelling, added] = found->second;
    return added ? spelling : splitter_.DecodeToken(spelling);
  }

 private:
  absl::Status ReadProcessor(const Json& json) {
    const std::string type = json.is_null() ? "ByteLevel" : json.at("type");
    if (type == "Sequence") {
      for (const Json& each : json.at("processors")) SLUICE_RETURN_IF_ERROR(ReadProcessor(each));
    } else if (type == "TemplateProcessing") {
      std::vector<int32_t>* side = &prefix_;
      for (const Json& piece : json.at("single")) {
        if (piece.contains("Sequence")) {
          side = &suffix_;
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

  std::vector<int32_t> EncodePlain(std::string_view text, Place place) {
    std::vector<int32_t> ids;
    const std::string normal = splitter_.Normalized(text, place);
    normalized_.Cut(normal, [&](std::string_view part, std::optional<int32_t> id) {
      if (id) return ids.push_back(*id);
      splitter_.ForEachWord(part, part.data() == normal.data() ? place : Place::kAfterToken,
                            [&](std::string_view word, Place) { EncodeWord(word, ids); });
    });
    return ids;
  }

  void EncodeWord(std::string_view word, std::vector<int32_t>& ids) {
    if (word.size() > kLongestCachedWord) return bpe_.Encode(word, ids);
    if (words_.size() > kMostCachedWords) words_.clear();
    const auto [entry, fresh] = words_.try_emplace(word);
    if (fresh) bpe_.Encode(word, entry->second);
    ids.insert(ids.end(), entry->second.begin(), entry->second.end());
  }

  Bpe bpe_;
  PreTokenizer splitter_;
  // The added tokens that are matched before the normalizer runs, and those that are matched after it.
  AddedTokens raw_;
  AddedTokens normalized_;
  absl::flat_hash_map<std::string, int32_t> added_ids_;
  // For each id, the token's text and whether it is an added token.
  absl::flat_hash_map<int32_t, std::pair<std::string, bool>> spellings_;
  std::vector<int32_t> prefix_;
  std::vector<int32_t> suffix_;
  absl::flat_hash_map<std::string, std::vector<int32_t>> words_;
};

class ByteTokenizer final : public Tokenizer {
 public:
  absl::StatusOr<Encoding> Encode(std::string_view text, std::span<const size_t> marks, bool /*continues*/) override {
    Encoding result{.marks = {marks.begin(), marks.end()}};
    for (const char byte : text) result.ids.push_back(static_cast<uint8_t>(byte));
    return result;
  }
  std::optional<int32_t> Find(const std::string& /*token*/) const override { return std::nullopt; }
  std::string Decode(int32_t id) const override { return std::string(id < 256 ? 1 : 0, static_cast<char>(id)); }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Parse(std::string_view json, const Json& more_tokens) {
  SLUICE_ASSIGN_OR_RETURN(Json parsed, ParseJsonObject(json));
  auto tokenizer = std::make_unique<BpeTokenizer>();
  try {
    for (const auto& [id, token] : more_tokens.items())
      parsed["added_tokens"].emplace_back(token)["id"] = std::stoi(id);
    SLUICE_RETURN_IF_ERROR(tokenizer->Read(parsed));
  } catch (const std::exception& error) {
    return BadInput("malformed: ", error.what());
  }
  return tokenizer;
}

std::unique_ptr<Tokenizer> Tokenizer::Bytes() { return std::make_unique<ByteTokenizer>(); }

// A split is safe where no pre-tokenizer pattern in use matches across it: between a letter and a following space, CJK
// full stop or CJK comma, or between a lone line break and a following letter.
size_t Tokenizer::SafeCut(std::string_view text) {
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

}  // namespace sluice
