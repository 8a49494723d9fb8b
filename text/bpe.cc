#include "sluice/text/bpe.h"

#include <functional>
#include <queue>

#include "absl/strings/str_format.h"
#include "sluice/base/status.h"
#include "sluice/text/unicode.h"

namespace sluice {

absl::StatusOr<Bpe> Bpe::Parse(const Json& model) {
  // The oldest tokenizer.json files name no model type.
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : "not BPE");
  if (type != "BPE") return BadInput("its model is ", type, ", and only BPE is supported");
  for (const char* name : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json value = model.value(name, Json());
    if (!value.is_null() && value.dump() != R"("")" && value != 0)
      return BadInput("its model's ", name, " is not supported");
  }
  Bpe bpe;
  for (const auto& [token, id] : model.at("vocab").items()) {
    if (!id.is_number_unsigned() || id > INT32_MAX) return BadInput("the id of ", token, " is out of range");
    bpe.vocabulary_[token] = id;
  }
  for (int32_t rank = 0; const Json& merge : model.at("merges")) {
    const std::string text = merge.is_string() ? merge.get<std::string>() : "";
    const std::string left = merge.is_string() ? text.substr(0, text.find(' ')) : merge.at(0).get<std::string>();
    const std::string right = merge.is_string() ? text.substr(text.find(' ') + 1) : merge.at(1).get<std::string>();
    const std::optional<int32_t> first = bpe.Find(left);
    const std::optional<int32_t> second = bpe.Find(right);
    const std::optional<int32_t> result = bpe.Find(left + right);
    if (!first || !second || !result) return BadInput("the merge ", merge.dump(), " is outside its vocabulary");
    bpe.merges_[{*first, *second}] = {rank++, *result};
  }
  if (const Json unknown = model.value("unk_token", Json()); unknown.is_string())
    bpe.unknown_ = bpe.Find(unknown.get<std::string>());
  bpe.fuses_unknowns_ = model.value("fuse_unk", false);
  bpe.byte_fallback_ = model.value("byte_fallback", false);
  bpe.ignores_merges_ = model.value("ignore_merges", false);
  return bpe;
}

std::optional<int32_t> Bpe::Find(std::string_view token) const {
  const auto found = vocabulary_.find(token);
  return found == vocabulary_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<int32_t> Bpe::Symbols(std::string_view word) const {
  std::vector<int32_t> symbols;
  for (const std::string_view character : Characters(word)) {
    if (const std::optional<int32_t> id = Find(character)) {
      symbols.push_back(*id);
      continue;
    }
    const size_t before = symbols.size();
    for (size_t i = 0; byte_fallback_ && i < character.size(); ++i) {
      if (const std::optional<int32_t> id = Find(absl::StrFormat("<0x%02X>", static_cast<uint8_t>(character[i]))))
        symbols.push_back(*id);
    }
    if (symbols.size() == before + character.size()) continue;
    symbols.resize(before);
    if (unknown_ && !(fuses_unknowns_ && before > 0 && symbols.back() == *unknown_)) symbols.push_back(*unknown_);
  }
  return symbols;
}

void Bpe::Encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (const std::optional<int32_t> whole = ignores_merges_ ? Find(word) : std::nullopt) return ids.push_back(*whole);
  // The symbols form a doubly linked list. A symbol that has been merged into the one before it is set to kGone.
  constexpr int32_t kGone = -1;
  std::vector<int32_t> symbols = Symbols(word);
  const int size = static_cast<int>(symbols.size());
  std::vector<std::pair<int, int>> links(size);
  for (int i = 0; i < size; ++i) links[i] = {i - 1, i + 1};
  const auto merge_at = [&](int place) -> const Merge* {
    if (place < 0 || links[place].second >= size) return nullptr;
    const auto found = merges_.find(std::pair(symbols[place], symbols[links[place].second]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  // The candidate merges, lowest merge rank first and then leftmost first.
  std::priority_queue<std::pair<int32_t, int>, std::vector<std::pair<int32_t, int>>, std::greater<>> queue;
  const auto offer = [&](int place) {
    if (const Merge* merge = merge_at(place)) queue.emplace(merge->rank, place);
  };
  for (int i = 0; i < size; ++i) offer(i);
  while (!queue.empty()) {
    const auto [rank, place] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(place);
    if (merge == nullptr || merge->rank != rank) continue;
    auto& [previous, next] = links[place];
    symbols[place] = merge->result;
    symbols[next] = kGone;
    next = links[next].second;
    if (next < size) links[next].first = place;
    offer(previous);
    offer(place);
  }
  for (int i = 0; i < size; i = links[i].second) ids.push_back(symbols[i]);
}

}  // namespace sluice
