#include "sluice/trainer/planning/cards.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <map>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "yaml-cpp/yaml.h"

namespace sluice {
namespace {

constexpr int kMaxCards = 4096;

struct Listed {
  // The words of the name that CUDA gives the card.
  std::string_view words;
  double gibibytes;
  double teraflops;
  // In GB/s. Without NVLink, the two links are what PCIe reaches in practice.
  double memory;
  double link = 12;
  double host = 22;
};

// The first entry whose words are in a GPU's name counts, so a variant must come before its family.
constexpr auto kCards = std::to_array<Listed>({{"B200", 179, 2250, 8000, 900, 50},
                                               {"H200 NVL", 140, 835, 4800, 450, 50},
                                               {"H200", 140, 989, 4800, 450, 50},
                                               {"GH200", 95, 989, 4000, 450, 350},
                                               {"H100 NVL", 93, 835, 3900, 300, 50},
                                               {"H100 PCIe", 79.6, 756, 2000, 50, 50},
                                               {"H100", 79.6, 989, 3350, 450, 50},
                                               {"A100 40GB", 40, 312, 1555, 300},
                                               {"A100", 80, 312, 2039, 300},
                                               {"A40", 45, 149.7, 696, 22},
                                               {"A30", 24, 165, 933, 22},
                                               {"A10", 22.5, 125, 600, 22},
                                               {"L40S", 45, 362, 864, 22},
                                               {"L40", 45, 181, 864, 22},
                                               {"L4", 22.5, 121, 300, 22},
                                               {"T4", 15, 65, 320, 10, 11},
                                               {"RTX A6000", 48, 154.8, 768, 22},
                                               {"RTX A5000", 24, 111.1, 768, 22},
                                               {"RTX 6000 Ada", 48, 364.2, 960, 22},
                                               {"RTX 5090", 31.8, 209.5, 1792, 24, 50},
                                               {"RTX 5080", 15.9, 112.6, 960, 24, 50},
                                               {"RTX 4090", 24, 165.2, 1008},
                                               {"RTX 4080", 16, 97.5, 717},
                                               {"RTX 4060 Ti", 16, 44.1, 288, 6, 11},
                                               {"RTX 3090 Ti", 24, 80, 1008},
                                               {"RTX 3090", 24, 71, 936},
                                               {"RTX 3060", 12, 25.5, 360}});

// Words that mark a MIG slice of a card, or another card that shares a listed name.
constexpr std::array kUnlisted = {"MIG", "Laptop", "D", "Ti", "SUPER"};

Card CardOf(const Listed& listed) {
  return {std::string(listed.words), std::ldexp(listed.gibibytes, 30), listed.teraflops * 1e12, listed.memory * 1e9,
          listed.link * 1e9, listed.host * 1e9, listed.words != "T4",
          // The names of Hopper's and Blackwell's data-centre cards.
          listed.words.find_first_of("BGH") == 0};
}

std::string KeyOf(std::string_view name) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(name),
                             {{" ", ""}, {"-", ""}, {"_", ""}, {"nvidia", ""}, {"geforce", ""}, {"×", "x"}});
}

absl::StatusOr<Card> FindCard(std::string_view name) {
  const std::string key = KeyOf(name);
  std::vector<std::string> keys;
  for (const Listed& listed : kCards) {
    const std::string& own = keys.emplace_back(KeyOf(listed.words));
    if (own == key || own == "rtx" + key || (key == own + "80gb" && std::round(listed.gibibytes) == 80))
      return CardOf(listed);
  }
  return BadInput("unknown card \"", name, "\"; ", Suggest(key, keys),
                  "; or describe it in a YAML file, as docs/memory.md shows");
}

absl::Status Add(const Card& card, int count, std::vector<Card>& cards) {
  if (count < 1 || count > kMaxCards - std::ssize(cards)) return BadInput("there must be 1 to ", kMaxCards, " cards");
  cards.insert(cards.end(), count, card);
  return absl::OkStatus();
}

absl::Status AddDescribed(const YAML::Node& entry, std::vector<Card>& cards) {
  if (!entry.IsMap()) return BadInput("a card is a map, such as {name: mine, memory: 20GiB, tflops: 100}");
  const std::map<std::string, std::pair<double Card::*, double>> rates = {
      {"tflops", {&Card::flops, 1e12}},
      {"memory_gb_per_s", {&Card::memory_bandwidth, 1e9}},
      {"link_gb_per_s", {&Card::link_bandwidth, 1e9}},
      {"host_gb_per_s", {&Card::host_bandwidth, 1e9}}};
  std::map<std::string, std::string> given;
  for (const auto& item : entry) given[absl::AsciiStrToLower(item.first.Scalar())] = item.second.Scalar();
  const std::string name = given.contains("name") ? given["name"] : "own card";
  Card card = FindCard(name).value_or(Card{name});
  int count = 1;
  for (const auto& [key, text] : given) {
    bool valid = true;
    if (key == "count") {
      valid = absl::SimpleAtoi(text, &count);
    } else if (key == "memory") {
      card.memory = static_cast<double>(ParseBytes(text).value_or(0));
      valid = card.memory >= (1 << 20);
    } else if (double rate = 0; rates.contains(key)) {
      valid = absl::SimpleAtod(text, &rate) && rate > 0 && std::isfinite(rate);
      card.*rates.at(key).first = rate * rates.at(key).second;
    } else if (key != "name") {
      return BadInput(
          "unknown key \"", key, "\"; ",
          Suggest(key, {"name", "count", "memory", "tflops", "memory_gb_per_s", "link_gb_per_s", "host_gb_per_s"}));
    }
    if (!valid)
      return BadInput(key, " must be ", key == "memory" ? "a size such as 20GiB" : "a positive number", ", not \"",
                      text, "\"");
  }
  if (card.memory == 0 || card.flops == 0)
    return BadInput("\"", name, "\" is no listed card, so it needs memory and tflops");
  // Most cards do about this many FLOPs for each byte that they can move.
  if (card.memory_bandwidth == 0) card.memory_bandwidth = card.flops / 150;
  return Add(card, count, cards);
}

absl::StatusOr<std::vector<Card>> ReadCards(const std::filesystem::path& path) {
  SLUICE_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 1 << 20));
  std::vector<Card> cards;
  try {
    const YAML::Node root = YAML::Load(text);
    const YAML::Node list = root.IsMap() && root.size() == 1 && root["devices"] ? root["devices"] : root;
    for (const YAML::Node& entry : list.IsSequence() ? list.as<std::vector<YAML::Node>>() : std::vector{list}) {
      SLUICE_RETURN_IF_ERROR(
          WithContext(AddDescribed(entry, cards), absl::StrCat(path.string(), ":", entry.Mark().line + 1)));
    }
  } catch (const YAML::Exception& error) {
    return BadInput(path.string(), ":", error.mark.line + 1, ": ", error.msg);
  }
  if (cards.empty()) return BadInput(path.string(), ": lists no card");
  return cards;
}

}  // namespace

std::optional<Card> CardNamed(std::string_view name) {
  const auto words_of = [](std::string_view text) -> std::vector<std::string_view> {
    return absl::StrSplit(text, absl::ByAnyChar(" -"));
  };
  const auto within = [&](std::string_view text) {
    return [words = words_of(text)](std::string_view word) { return std::ranges::count(words, word) > 0; };
  };
  const auto* found = std::ranges::find_if(
      kCards, [&](const Listed& listed) { return std::ranges::all_of(words_of(listed.words), within(name)); });
  if (found == kCards.end()) return std::nullopt;
  for (const char* word : kUnlisted) {
    if (within(name)(word) && !within(found->words)(word)) return std::nullopt;
  }
  return CardOf(*found);
}

std::optional<double> PeakFlops(std::string_view name, c10::ScalarType precision) {
  const std::optional<Card> card = CardNamed(name);
  return card && precision != c10::kFloat ? std::optional(card->flops) : std::nullopt;
}

absl::StatusOr<std::vector<Card>> ParseDevices(const std::string& devices) {
  std::error_code ignored;
  if (devices.ends_with(".yaml") || devices.ends_with(".yml") || std::filesystem::is_regular_file(devices, ignored))
    return ReadCards(devices);
  std::vector<Card> cards;
  for (const std::string_view item : absl::StrSplit(devices, absl::ByAnyChar(",+;"), absl::SkipWhitespace())) {
    const std::string key = KeyOf(item);
    int count = 1;
    const size_t times = key.find_first_not_of("0123456789");
    const bool counted = times > 0 && times < key.size() && (key[times] == 'x' || key[times] == '*');
    if (counted && !absl::SimpleAtoi(key.substr(0, times), &count)) count = 0;
    const absl::StatusOr<Card> card = FindCard(counted ? key.substr(times + 1) : key);
    SLUICE_RETURN_IF_ERROR(WithContext(card.ok() ? Add(*card, count, cards) : card.status(), "--devices"));
  }
  if (cards.empty()) return BadInput("--devices needs cards, such as 4xrtx4090");
  return cards;
}

}  // namespace sluice
