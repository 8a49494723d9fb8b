#include "sluice/python/native/casters.h"

#include <string>
#include <utility>
#include <vector>

#include "ATen/core/jit_type.h"

namespace sluice::python {

Value ToValue(py::handle object) {
  if (object.is_none()) return {};
  if (at::Tensor tensor = UnwrapTensor(object.ptr()); tensor.defined()) return tensor;
  if (py::isinstance<py::str>(object)) return object.cast<std::string>();
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) return object.cast<int64_t>();
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  if (py::isinstance<py::tuple>(object)) {
    std::vector<Value> items;
    for (const py::handle item : object) items.push_back(ToValue(item));
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (py::isinstance<py::list>(object)) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const py::handle item : object) list.push_back(ToValue(item));
    return list;
  }
  if (!py::isinstance<py::dict>(object)) {
    throw py::type_error(
        py::str("a {} cannot be sent; use tensors, numbers, strings and None, in lists, tuples and dicts")
            .format(py::type::handle_of(object).attr("__name__"))
            .cast<std::string>());
  }
  const auto given = object.cast<py::dict>();
  const bool numbered = !given.empty() && py::isinstance<py::int_>(given.begin()->first);
  c10::impl::GenericDict dict(numbered ? c10::TypePtr(c10::IntType::get()) : c10::StringType::get(),
                              c10::AnyType::get());
  for (const auto& [key, item] : given) dict.insert(ToValue(key), ToValue(item));
  return dict;
}

py::object ToObject(const Value& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isTuple() || value.isList()) {
    py::list items;
    for (const Value& item : value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef())
      items.append(ToObject(item));
    return value.isList() ? py::object(items) : py::tuple(items);
  }
  if (!value.isGenericDict()) return py::none();
  py::dict dict;
  for (const auto& entry : value.toGenericDict()) dict[ToObject(entry.key())] = ToObject(entry.value());
  return dict;
}

}  // namespace sluice::python
