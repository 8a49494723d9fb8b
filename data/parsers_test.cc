// Fuzzes the parsers of text/, and tests the budget of a template. The tests in tests/data
// compare the parsers with the libraries that they reimplement.

#include <string>
#include <utility>
#include <vector>

#include "sluice/base/fuzzing.h"
#include "sluice/data/examples/example.h"
#include "sluice/text/jinja/template.h"
#include "sluice/text/text_file.h"
#include "sluice/text/tokenizer.h"
#include "sluice/text/unicode.h"

namespace sluice {
namespace {

absl::StatusOr<std::string> Render(const std::string& source) {
  SLUICE_ASSIGN_OR_RETURN(const jinja::Template compiled, jinja::Template::Compile(source));
  const jinja::Value variables = jinja::FromJson(OrderedJson::parse(R"({"m": [{"a": " é "}, {"a": "y", "b": 2}]})"));
  SLUICE_ASSIGN_OR_RETURN(const jinja::Text text, compiled.Render(*variables.dict(), 0, absl::Now()));
  return text.bytes();
}

TEST(JinjaTest, StaysWithinItsBudget) {
  const auto repeat = [](const std::string& start, const std::string& step) {
    return "{% set n = namespace(x=" + start + ") %}{% for i in range(999) %}{% set n.x = " + step + " %}{% endfor %}";
  };
  for (const auto& [source, cause] : std::vector<std::pair<std::string, std::string>>{
           {"{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "more steps"},
           {"{{ '' * 99999999999 }}", "more steps"},
           {"{{ 'x' * 99999999999 }}", "than a template may"},
           {repeat("'x'", "n.x ~ n.x"), "more memory"},
           {repeat("[1]", "n.x + n.x"), "more memory"},
           {repeat("'x'", "n.x | replace('x', n.x ~ 'x')"), "more memory"},
           {repeat("[]", "[n.x]"), "nested too deeply"},
           {repeat("[]", "([n.x, n.x] if i < 90 else n.x | tojson)"), "than a template may"},
           {"{% macro f(x) %}{{ f(x) }}{% endmacro %}{{ f(1) }}", "too deeply"},
           {"{{ " + std::string(5000, '(') + " }}", "nested too deeply"},
           {"{{ 'a' + m[0].b }}", "string + undefined"},
       }) {
    EXPECT_THAT(RefusalOf(Render(source)), testing::HasSubstr(cause)) << source.substr(0, 200);
  }
}

TEST(FuzzTest, Templates) {
  Fuzz(
      "{% macro f(a, b=2) %}{{ '%s' % a }}{{ '{}'.format(b) }}{% endmacro %}{% set t | upper %}{{ f(1.5) }}{% endset %}"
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
        return tokenizer
            ->Encode("abab <s> é a",
                     std::vector<Tokenizer::Mark>{{1, Tokenizer::Mark::Rule::kEndedBefore},
                                                  {6, Tokenizer::Mark::Rule::kStartedBefore}},
                     false)
            .status();
      });
}

TEST(FuzzTest, LinesAndTheirFiles) {
  const std::filesystem::path chat = WriteTestFile("chat.jinja",
                                                   "{{ tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ "
                                                   "m.content }}{{ m.tool_calls }}<|im_end|>{% endfor %}");
  ASSERT_OK_AND_ASSIGN(const ChatTokenizer chat_tokenizer, ChatTokenizer::Open("", chat));
  const auto parse = [&](std::string_view line) {
    return ExampleReader({}, [&] { return &chat_tokenizer; }).Read({.json = std::string(line)}).status();
  };
  Fuzz(R"({"input_ids": [1, 2, 0], "labels": [-100, 2, 0], "attention_mask": [1, 1, 0]})", parse);
  Fuzz(R"({"prompt": [{"role": "user", "content": "1"}], "completion": [{"role": "assistant", "content": "2"}]})",
       parse);
  Fuzz(
      R"({"system": "s", "tools": "[{}]", "chat_template_kwargs": {"a": 1}, "conversations": [{"from": "human", "value": [{"type": "text", "text": "1"}]},
       {"from": "function_call", "value": "{\"name\": \"f\"}", "weight": 0}, {"role": "tool", "content": [1]}, {"role": "gpt", "content": null}]})",
      parse);
  std::string wide;
  for (const char c : std::string_view("{\"text\": \"1\"}\r\n")) wide += {c, '\0'};
  Fuzz("\xFF\xFE" + wide, [&](const std::string& bytes) {
    std::string text;
    SLUICE_RETURN_IF_ERROR(ForEachBlock(WriteTestFile("mutant", bytes), [&](std::string_view block, int64_t) {
      text += block;
      return absl::OkStatus();
    }));
    return parse(text);
  });
}

}  // namespace
}  // namespace sluice
