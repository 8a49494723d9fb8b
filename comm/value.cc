#include "sluice/comm/value.h"

#include <utility>

namespace sluice {

std::vector<at::Tensor> TensorsOf(const Value& value) {
  std::vector<at::Tensor> tensors;
  MapTensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

Value MapTensors(const Value& value, absl::FunctionRef<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (value.isTuple()) {
    std::vector<Value> items;
    for (const Value& item : value.toTupleRef().elements()) items.push_back(MapTensors(item, replace));
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const Value& item : value.toListRef()) list.push_back(MapTensors(item, replace));
    return list;
  }
  if (value.isGenericDict()) {
    const c10::impl::GenericDict original = value.toGenericDict();
    c10::impl::GenericDict dict(original.keyType(), original.valueType());
    for (const auto& entry : original) {
      const Value key = MapTensors(entry.key(), replace);
      dict.insert(key, MapTensors(entry.value(), replace));
    }
    return dict;
  }
  return value;
}

}  // namespace sluice
