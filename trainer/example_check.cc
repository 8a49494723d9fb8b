#include "sluice/trainer/example_check.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

// Describes a value's structure, dtypes and all dimensions but the first, as in "(Float[*, 3], None)".
std::string Form(const Value& value) {
  std::vector<std::string> items;
  if (value.isTensor()) {
    for (const int64_t extent : value.toTensor().sizes()) items.push_back(items.empty() ? "*" : absl::StrCat(extent));
    return absl::StrCat(c10::toString(value.toTensor().scalar_type()), "[", absl::StrJoin(items, ", "), "]");
  }
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) items.push_back(c10::str(entry.key(), ": ", Form(entry.value())));
    std::ranges::sort(items);
    return absl::StrCat("{", absl::StrJoin(items, ", "), "}");
  }
  if (!value.isTuple() && !value.isList()) return value.tagKind();
  for (const Value& item : value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef())
    items.push_back(Form(item));
  return absl::StrCat(value.isList() ? "[" : "(", absl::StrJoin(items, ", "), value.isList() ? "]" : ")");
}

absl::Status CheckForm(std::string_view name, const Value& example, const Value& value) {
  if (Form(value) == Form(example)) return absl::OkStatus();
  return BadInput("the ", name, " must be ", Form(example), ", not ", Form(value));
}

}  // namespace

absl::Status CheckLikeExample(const Microbatch& example, const Microbatch& data, bool scored) {
  SLUICE_RETURN_IF_ERROR(CheckForm("input", example.input, data.input));
  if (scored || !data.target.isNone()) SLUICE_RETURN_IF_ERROR(CheckForm("target", example.target, data.target));
  // The first dimensions are checked only if the example itself can be split into samples along them.
  return SplitBatch(example.input, example.target, 1).ok() ? SplitBatch(data.input, data.target, 1).status()
                                                           : absl::OkStatus();
}

}  // namespace sluice
