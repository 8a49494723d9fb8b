#include "sluice/trainer/export/stacks.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "ATen/ops/empty.h"
#include "sluice/models/families.h"

namespace sluice {
namespace {

Export::Tensor Join(const StackedTensor& stack, const std::vector<Export::Tensor>& parts) {
  Export::Tensor joined{{stack.name, parts[0].info.dtype, stack.shape}};
  for (const Export::Tensor& part : parts)
    joined.sources.insert(joined.sources.end(), part.sources.begin(), part.sources.end());
  joined.make = [parts, info = joined.info](const std::vector<at::Tensor>& sources) {
    at::Tensor whole = at::empty(info.shape, info.dtype);
    const at::Tensor rows = whole.view({std::ssize(parts), -1});
    auto next = sources.begin();
    for (int64_t i = 0; i < std::ssize(parts); next += std::ssize(parts[i++].sources))
      rows[i].copy_((parts[i].make ? parts[i].make({next, next + std::ssize(parts[i].sources)}) : *next).flatten());
    return whole;
  };
  return joined;
}

}  // namespace

void JoinStacks(Export& arranged) {
  const auto config = arranged.files.find("config.json");
  if (config == arranged.files.end()) return;
  const absl::StatusOr<LanguageModel> model =
      DescribeModel(ParseJsonObject(config->second).value_or(Json::object()), std::nullopt);
  if (!model.ok()) return;
  std::vector<Export::Tensor>& tensors = arranged.tensors;
  std::map<std::string, size_t> places;
  for (size_t i = 0; i < tensors.size(); ++i) places[tensors[i].info.name] = i;
  for (const StackedTensor& stack : model->stacks) {
    // A model that trained through `transformers` has that library's tensors already.
    if (!stack.exported ||
        !std::ranges::all_of(stack.parts, [&](const std::string& name) { return places.contains(name); }))
      continue;
    std::vector<Export::Tensor> parts(stack.parts.size());
    for (size_t i = 0; i < parts.size(); ++i) std::swap(parts[i], tensors[places[stack.parts[i]]]);
    tensors[places[stack.parts[0]]] = Join(stack, parts);
  }
  std::erase_if(tensors, [](const Export::Tensor& tensor) { return tensor.sources.empty(); });
}

}  // namespace sluice
