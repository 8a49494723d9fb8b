#include "sluice/text/pattern.h"

#include <array>
#include <stdexcept>

#include "absl/strings/str_replace.h"
#include "sluice/base/status.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include "pcre2.h"

namespace sluice {
namespace {

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> text = {};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

absl::StatusOr<Pattern> Pattern::Compile(const std::string& expression, bool literal) {
  // The patterns in tokenizer.json are written for Oniguruma, whose \s, unlike PCRE2's, leaves out U+180E.
  const std::string text =
      literal ? expression
              : absl::StrReplaceAll(
                    expression, {{R"(\\)", R"(\\)"}, {R"(\s)", R"(\p{White_Space})"}, {R"(\S)", R"(\P{White_Space})"}});
  int error = 0;
  PCRE2_SIZE place = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                    PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE), &error, &place, nullptr);
  if (code == nullptr) return BadInput("the pattern ", expression, " cannot be used: ", ErrorText(error));
  // If JIT compilation is not allowed, PCRE2 interprets the pattern instead.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  Pattern pattern;
  pattern.code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  return pattern;
}

void Pattern::Cut(std::string_view text, const std::function<void(std::string_view, bool)>& visit) const {
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> kMatch(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  for (size_t done = 0; done < text.size();) {
    const auto match = [&](uint32_t options) {
      return pcre2_match(static_cast<const pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(text.data()),
                         text.size(), done, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY | options, kMatch.get(), nullptr);
    };
    int result = match(0);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = match(PCRE2_NO_JIT);
    if (result == PCRE2_ERROR_NOMATCH) return visit(text.substr(done), false);
    if (result < 0) throw std::runtime_error("the tokenizer's pattern failed: " + ErrorText(result));
    const size_t start = pcre2_get_ovector_pointer(kMatch.get())[0];
    const size_t end = pcre2_get_ovector_pointer(kMatch.get())[1];
    if (start > done) visit(text.substr(done, start - done), false);
    visit(text.substr(start, end - start), true);
    done = end;
  }
}

}  // namespace sluice
