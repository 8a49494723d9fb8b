// Fuzzes the parsers of text/, and tests corner cases of Jinja. tests/tokenizer_test.py compares the parsers with the
// libraries that they reimplement.

#include <string>
#include <utility>
#include <vector>

#include "sluice/base/fuzzing.h"
#include "sluice/data/example.h"
#include "sluice/text/jinja.h"
#include "sluice/text/text_file.h"
#include "sluice/text/tokenizer.h"
#include "sluice/text/unicode.h"

namespace sluice {
namespace {

absl::StatusOr<std::string> Render(const std::string& source) {
  SLUICE_ASSIGN_OR_RETURN(const jinja::Template render, jinja::Compile(source));
  return render(OrderedJson::parse(R"({"m": [{"a": " é "}, {"a": "y", "b": 2}]})"));
}

TEST(JinjaTest, FollowsPython) {
  for (const auto& [source, expected] : std::vector<std::pair<std::string, std::string>>{
           {"  {% if m %}\n  a\n  {%+ endif +%}\nb {#- c -#} c\n", "  a\n  \nbc"},
           {"{% set x = 1 %}{% for i in m %}{% set x = x + 1 %}{{ x }}{% endfor %}{{ x }}", "221"},
           {"{{ -7 // 2 }} {{ -7 % 2 }} {{ 1 + 2 * 3 ~ '' if false else 'no' }} {{ 0 or '' or 'x' }} {{ 2 and 3 }}",
            "-4 1 no x 3"},
           {"{{ m[0].a | trim | length }}{{ m[0].a[::-1][1:] }}{{ m[-1]['b'] }}{{ m[0].b }}{{ m[5] is defined }}",
            "1é 2False"},
           {"{% for k, v in m[1].items() if v is string %}{{ k }}{{ loop.length }}{% endfor %}{{ {'k': [none]}|tojson "
            "}}",
            R"(a1{"k": [null]})"},
       }) {
    EXPECT_EQ(Render(source).value_or("failed"), expected) << source;
  }
  EXPECT_THAT(RefusalOf(Render("{{ " + std::string(5000, '(') + " }}")), testing::HasSubstr("nested too deeply"));
  EXPECT_THAT(RefusalOf(Render("{{ 'a' + m[0].b }}")), testing::HasSubstr("string + undefined"));
}

TEST(FuzzTest, Templates) {
  Fuzz(
      "{% set n = namespace(i=0) %}{%- for x in m[1:] + [{'a': 'z'}] %}{% if not x.b is none and 7 % 2 > 0 %}"
      "{{ x['a'].split('y')[-1]|trim ~ range(3)|join(',') }}{% set n.i = n.i - 1 %}{% else %}{# c #}{% endif %}{% "
      "endfor %}",
      [](const std::string& source) {
        return ValidUtf8Length(source) < source.size() ? BadInput("") : Render(source).status();
      });
}

TEST(FuzzTest, Tokenizers) {
  Fuzz(
      R"({"added_tokens": [{"id": 5, "content": "<s>", "lstrip": true, "normalized": true}], "normalizer": {"type": "NFC"},
      "pre_tokenizer": {"type": "Split", "pattern": {"Regex": "\\s?\\p{L}{1,3}"}, "behavior": "MergedWithNext"},
      "model": {"vocab": {"a": 0, "b": 1, "ab": 2, "<0xC3>": 3, "?": 4}, "merges": ["a b"], "unk_token": "?", "byte_fallback": true}})",
      [](const std::string& json) {
        SLUICE_ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Parse(json));
        tokenizer->Decode(3);
        return tokenizer->Encode("abab <s> é a", std::vector<size_t>{1, 6}, false).status();
      });
}

TEST(FuzzTest, LinesAndTheirFiles) {
  const std::filesystem::path chat = WriteTestFile(
      "chat.jinja", "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}");
  ASSERT_OK_AND_ASSIGN(const ChatTokenizer chat_tokenizer, ChatTokenizer::Open("", chat));
  const auto parse = [&](std::string_view line, int64_t = 0) {
    return Example::Parse(line, [&] { return &chat_tokenizer; }).status();
  };
  Fuzz(R"({"input_ids": [1, 2, 0], "labels": [-100, 2, 0], "attention_mask": [1, 1, 0]})", parse);
  Fuzz(R"({"prompt": [{"role": "user", "content": "1"}], "completion": [{"role": "assistant", "content": "2"}]})",
       parse);
  std::string wide;
  for (const char c : std::string_view("{\"text\": \"1\"}\r\n")) wide += {c, '\0'};
  Fuzz("\xFF\xFE" + wide,
       [&](const std::string& bytes) { return ForEachBlock(WriteTestFile("mutant", bytes), parse); });
}

}  // namespace
}  // namespace sluice
