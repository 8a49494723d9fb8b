#include "sluice/comm/value_codec.h"

#include <array>
#include <span>
#include <utility>

#include "ATen/core/jit_type.h"
#include "sluice/base/status.h"
#include "sluice/proto/value.pb.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

constexpr int kMaxDepth = 32;

// The LibTorch types, indexed by proto::Value::Type. Containers keep their declared element types, so that
// toTensorVector() and the like still work on the receiving rank.
const std::array<c10::TypePtr, proto::Value::Type_ARRAYSIZE>& Types() {
  static const std::array<c10::TypePtr, proto::Value::Type_ARRAYSIZE> kTypes = {
      c10::AnyType::get(), c10::TensorType::get(), c10::BoolType::get(),
      c10::IntType::get(), c10::FloatType::get(),  c10::StringType::get()};
  return kTypes;
}

proto::Value::Type EncodeType(const c10::TypePtr& type) {
  for (size_t i = 0; i < Types().size(); ++i) {
    if (Types()[i]->kind() == type->kind()) return static_cast<proto::Value::Type>(i);
  }
  return proto::Value::ANY;
}

// Encode() and Decode() throw, as IValue does.
void Encode(const Value& value, int depth, proto::Value& out, std::vector<at::Tensor>& tensors) {
  TORCH_CHECK(depth <= kMaxDepth, "a value that crosses ranks may be nested at most ", kMaxDepth, " deep");
  const auto append = [&](proto::Value::Items* items, const Value& item) {
    Encode(item, depth + 1, *items->add_items(), tensors);
  };
  if (value.isNone()) {
    out.mutable_none();
  } else if (value.isTensor() && !value.toTensor().defined()) {
    out.mutable_tensor()->set_undefined(true);
  } else if (value.isTensor()) {
    out.mutable_tensor()->set_requires_grad(tensors.emplace_back(value.toTensor()).requires_grad());
  } else if (value.isBool()) {
    out.set_boolean(value.toBool());
  } else if (value.isInt()) {
    out.set_integer(value.toInt());
  } else if (value.isDouble()) {
    out.set_real(value.toDouble());
  } else if (value.isString()) {
    out.set_text(value.toStringRef());
  } else if (value.isTuple()) {
    proto::Value::Items* items = out.mutable_tuple();
    for (const Value& item : value.toTupleRef().elements()) append(items, item);
  } else if (value.isList()) {
    out.mutable_list()->set_item_type(EncodeType(value.toList().elementType()));
    for (const Value& item : value.toListRef()) append(out.mutable_list(), item);
  } else {
    TORCH_CHECK(value.isGenericDict(), "a value of type ", value.tagKind(),
                " cannot cross ranks; use tensors, numbers, strings and None, in lists, tuples and dicts");
    const c10::impl::GenericDict dict = value.toGenericDict();
    out.mutable_dict()->set_key_type(EncodeType(dict.keyType()));
    out.mutable_dict()->set_item_type(EncodeType(dict.valueType()));
    for (const auto& entry : dict) {
      append(out.mutable_dict(), entry.key());
      append(out.mutable_dict(), entry.value());
    }
  }
}

// Rebuilds a value, taking the tensors that it needs off the front of `tensors`.
Value Decode(const proto::Value& in, std::span<at::Tensor>& tensors) {
  const auto decode_all = [&](const proto::Value::Items& items) {
    std::vector<Value> values;
    for (const proto::Value& item : items.items()) values.push_back(Decode(item, tensors));
    return values;
  };
  switch (in.kind_case()) {
    case proto::Value::kTensor: {
      if (in.tensor().undefined()) return at::Tensor();
      TORCH_CHECK(!tensors.empty(), "received a value with too few tensors");
      at::Tensor tensor = std::move(tensors.front());
      tensors = tensors.subspan(1);
      return in.tensor().requires_grad() ? tensor.requires_grad_() : tensor;
    }
    case proto::Value::kBoolean:
      return in.boolean();
    case proto::Value::kInteger:
      return in.integer();
    case proto::Value::kReal:
      return in.real();
    case proto::Value::kText:
      return in.text();
    case proto::Value::kTuple:
      return c10::ivalue::Tuple::create(decode_all(in.tuple()));
    case proto::Value::kList: {
      c10::impl::GenericList list(Types().at(in.list().item_type()));
      for (Value& item : decode_all(in.list())) list.push_back(std::move(item));
      return list;
    }
    case proto::Value::kDict: {
      c10::impl::GenericDict dict(Types().at(in.dict().key_type()), Types().at(in.dict().item_type()));
      const std::vector<Value> items = decode_all(in.dict());
      for (size_t i = 0; i < items.size(); i += 2) dict.insert(items[i], items.at(i + 1));
      return dict;
    }
    default:
      return {};
  }
}

}  // namespace

absl::StatusOr<Message> EncodeValue(const std::string& label, const Value& value) {
  return CatchExceptions([&]() -> absl::StatusOr<Message> {
    Message message;
    proto::ValueHeader header;
    header.set_label(label);
    Encode(value, 0, *header.mutable_value(), message.tensors);
    message.note = header.SerializeAsString();
    return message;
  });
}

absl::StatusOr<Value> DecodeValue(Message message, int peer, const std::string& label) {
  proto::ValueHeader header;
  if (!header.ParseFromString(message.note)) return absl::DataLossError("received a damaged value header");
  if (header.label() != label) {
    return absl::FailedPreconditionError(absl::StrCat("the ranks are out of step: expected \"", label, "\" from rank ",
                                                      peer, ", which sent \"", header.label(), "\""));
  }
  std::span<at::Tensor> tensors = message.tensors;
  return CatchExceptions([&]() -> absl::StatusOr<Value> { return Decode(header.value(), tensors); });
}

absl::Status SendValue(Communicator& communicator, int peer, const std::string& label, const Value& value) {
  SLUICE_ASSIGN_OR_RETURN(Message message, EncodeValue(label, value));
  return CatchExceptions([&] { return communicator.Send(peer, std::move(message)); });
}

absl::StatusOr<PendingValue> PostReceiveValue(Communicator& communicator, int peer, std::string label) {
  SLUICE_ASSIGN_OR_RETURN(PendingMessage pending, communicator.Receive(peer));
  return [pending = std::move(pending), peer, label = std::move(label)]() -> absl::StatusOr<Value> {
    SLUICE_ASSIGN_OR_RETURN(Message message, CatchExceptions(pending));
    return DecodeValue(std::move(message), peer, label);
  };
}

absl::StatusOr<Value> ReceiveValue(Communicator& communicator, int peer, std::string label) {
  SLUICE_ASSIGN_OR_RETURN(const PendingValue pending, PostReceiveValue(communicator, peer, std::move(label)));
  return pending();
}

}  // namespace sluice
