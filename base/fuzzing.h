// A seeded fuzzer, for tests. SLUICE_FUZZ_ROUNDS and SLUICE_FUZZ_SEED vary its run.

#ifndef SLUICE_BASE_FUZZING_H_
#define SLUICE_BASE_FUZZING_H_

#include <array>
#include <cstdlib>
#include <functional>
#include <random>
#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "sluice/base/testing.h"

namespace sluice {

// Returns `text` with one to three random edits.
inline std::string Mutate(std::string text, std::mt19937& random) {
  constexpr std::array<std::string_view, 22> kWords = {"0",
                                                       "-1",
                                                       "65535",
                                                       "2147483648",
                                                       "9223372036854775807",
                                                       "1e999",
                                                       "null",
                                                       "[",
                                                       "]",
                                                       "{",
                                                       "}",
                                                       "\"",
                                                       ",",
                                                       ":",
                                                       "\n",
                                                       "\\",
                                                       "*a",
                                                       "&a ",
                                                       "..",
                                                       "\xff\xff\xff\xff\x0f",
                                                       "\xf0\x9f",
                                                       std::string_view("\0", 1)};
  for (auto changes = 1 + random() % 3; changes > 0 && !text.empty(); --changes) {
    const size_t place = random() % text.size();
    const size_t digit = text.find_first_of("0123456789", place);
    switch (random() % 6) {
      case 0:
        text[place] = static_cast<char>(text[place] ^ (1 << random() % 8));
        break;
      case 1:
        text.erase(place, 1 + random() % 8);
        break;
      case 2:
        text.insert(place, text.substr(random() % text.size(), random() % 40));
        break;
      case 3:
        text.insert(place, kWords[random() % kWords.size()]);
        break;
      default:
        if (digit != std::string::npos) text.replace(digit, 1, kWords[random() % 6]);
    }
  }
  return text;
}

// Calls `parse` on `good`, which it must accept, and then on random mutations of `good`. `parse` must reject at least
// one mutation, and must never throw or crash.
inline void Fuzz(const std::string& good, const std::function<absl::Status(const std::string&)>& parse) {
  const auto setting = [](const char* name, int number) {
    const char* text = std::getenv(name);
    return text == nullptr || absl::SimpleAtoi(text, &number) ? number : 0;
  };
  ASSERT_OK(parse(good));
  std::mt19937 random(setting("SLUICE_FUZZ_SEED", 1));
  int refused = 0;
  for (int round = setting("SLUICE_FUZZ_ROUNDS", 1500); round > 0; --round) {
    const std::string mutant = Mutate(good, random);
    ASSERT_NO_THROW(refused += parse(mutant).ok() ? 0 : 1) << absl::CEscape(mutant);
  }
  EXPECT_GT(refused, 0);
}

}  // namespace sluice

#endif  // SLUICE_BASE_FUZZING_H_
