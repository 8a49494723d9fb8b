#include "sluice/driver/wire.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "ATen/core/jit_type.h"
#include "ATen/ops/empty.h"
#include "absl/strings/str_join.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

constexpr int kMaxDepth = 16;
constexpr int kMaxDimensions = 64;
constexpr size_t kPieceBytes = 1 << 20;

using Dtype = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<Dtype, 10> kDtypes = {{{"float64", at::kDouble},
                                            {"float32", at::kFloat},
                                            {"float16", at::kHalf},
                                            {"bfloat16", at::kBFloat16},
                                            {"int64", at::kLong},
                                            {"int32", at::kInt},
                                            {"int16", at::kShort},
                                            {"int8", at::kChar},
                                            {"uint8", at::kByte},
                                            {"bool", at::kBool}}};

std::string_view BytesOf(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

// Returns the type that all the items share, or else Any. A precise type lets toTensorVector() and the like work.
c10::TypePtr CommonType(const std::vector<Value>& items, size_t first = 0, size_t stride = 1) {
  c10::TypePtr common;
  for (size_t i = first; i < items.size(); i += stride) {
    const Value& item = items[i];
    c10::TypePtr type = c10::AnyType::get();
    if (item.isTensor()) type = c10::TensorType::get();
    if (item.isBool() || item.isInt() || item.isDouble() || item.isString()) type = item.type();
    common = !common || common->kind() == type->kind() ? type : c10::AnyType::get();
  }
  return common ? common : c10::AnyType::get();
}

absl::StatusOr<Value> MakeDict(const std::vector<Value>& items) {
  const c10::TypePtr keys = items.empty() ? c10::StringType::get() : CommonType(items, 0, 2);
  if (items.size() % 2 != 0 || (keys->kind() != c10::TypeKind::StringType && keys->kind() != c10::TypeKind::IntType))
    return BadInput("a dict takes keys and values in turn, with keys that are all text or all integers");
  c10::impl::GenericDict dict(keys, CommonType(items, 1, 2));
  for (size_t i = 0; i < items.size(); i += 2) {
    if (!dict.insert(items[i], items[i + 1]).second) return BadInput("a dict has the same key twice");
  }
  return dict;
}

}  // namespace

void DescribeTensor(at::ScalarType dtype, at::IntArrayRef shape, v1::Tensor& out) {
  const auto* known = std::ranges::find(kDtypes, dtype, &Dtype::second);
  out.set_dtype(known == kDtypes.end() ? c10::toString(dtype) : known->first);
  out.mutable_shape()->Assign(shape.begin(), shape.end());
}

absl::StatusOr<at::ScalarType> DtypeOf(const v1::Tensor& tensor) {
  std::vector<std::string> names;
  for (const auto& [name, dtype] : kDtypes) {
    if (name == tensor.dtype()) return dtype;
    names.emplace_back(name);
  }
  const std::string shown = tensor.dtype().substr(0, 32);
  return BadInput("unknown dtype \"", shown, "\"; ", Suggest(shown, names));
}

absl::Status ValueWriter::Add(const Value& value, v1::Value& out) {
  return CatchExceptions([&] { return Add(value, 0, out); });
}

absl::Status ValueWriter::Add(const Value& value, int depth, v1::Value& out) {
  if (depth > kMaxDepth) return BadInput("a value may be nested at most ", kMaxDepth, " deep");
  const auto append = [&](c10::ArrayRef<Value> items, v1::Value::Items* list) {
    for (const Value& item : items) SLUICE_RETURN_IF_ERROR(Add(item, depth + 1, *list->add_items()));
    return absl::OkStatus();
  };
  if (value.isTuple()) return append(value.toTupleRef().elements().asArrayRef(), out.mutable_tuple());
  if (value.isList()) return append(value.toListRef(), out.mutable_list());
  if (value.isGenericDict()) {
    std::vector<Value> items;
    for (const auto& entry : value.toGenericDict()) items.insert(items.end(), {entry.key(), entry.value()});
    return append(items, out.mutable_dict());
  }
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = tensors_.emplace_back(value.toTensor().detach().cpu().resolve_neg().contiguous());
    DescribeTensor(tensor.scalar_type(), tensor.sizes(), *out.mutable_tensor());
    return DtypeOf(out.tensor()).status();
  }
  if (value.isBool()) {
    out.set_boolean(value.toBool());
  } else if (value.isInt()) {
    out.set_integer(value.toInt());
  } else if (value.isDouble()) {
    out.set_real(value.toDouble());
  } else if (value.isString()) {
    out.set_text(value.toStringRef());
  } else if (!value.isNone() && !value.isTensor()) {
    return BadInput("a value of type ", value.tagKind(), " cannot be sent");
  }
  return absl::OkStatus();
}

void ValueWriter::WritePieces(absl::FunctionRef<bool(std::string_view)> write) const {
  std::string piece;
  for (const at::Tensor& tensor : tensors_) {
    for (std::string_view rest = BytesOf(tensor); !rest.empty();) {
      if (piece.size() == kPieceBytes && !write(std::exchange(piece, {}))) return;
      const size_t taken = std::min(rest.size(), kPieceBytes - piece.size());
      piece.append(rest.substr(0, taken));
      rest.remove_prefix(taken);
    }
  }
  write(piece);
}

absl::StatusOr<Value> ValueReader::Add(const v1::Tensor& description) {
  SLUICE_ASSIGN_OR_RETURN(const at::ScalarType dtype, DtypeOf(description));
  if (description.shape_size() > kMaxDimensions)
    return BadInput("a tensor has more than ", kMaxDimensions, " dimensions");
  const std::vector<int64_t> shape(description.shape().begin(), description.shape().end());
  // An empty tensor also counts against the size limit, by its other dimensions, since a tensor computed from it may
  // not be empty.
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(1, extent), &bytes) || bytes > room_)
      return BadInput("a tensor of shape [", absl::StrJoin(shape, ", "), "] is impossible, or too large for one call");
  }
  room_ -= bytes;
  return CatchExceptions([&]() -> absl::StatusOr<Value> {
    at::Tensor tensor = at::empty(shape, dtype);
    if (tensor.numel() > 0) tensors_.push_back(tensor);
    return tensor;
  });
}

absl::StatusOr<Value> ValueReader::Add(const v1::Value& description, int depth) {
  if (depth > kMaxDepth) return BadInput("a value may be nested at most ", kMaxDepth, " deep");
  if (description.has_tensor()) return Add(description.tensor());
  if (description.has_boolean()) return Value(description.boolean());
  if (description.has_integer()) return Value(description.integer());
  if (description.has_real()) return Value(description.real());
  if (description.has_text()) return Value(description.text());
  if (description.kind_case() == v1::Value::KIND_NOT_SET) return Value();
  std::vector<Value> items;
  const v1::Value::Items& nested = description.has_list()    ? description.list()
                                   : description.has_tuple() ? description.tuple()
                                                             : description.dict();
  for (const v1::Value& item : nested.items()) {
    SLUICE_ASSIGN_OR_RETURN(items.emplace_back(), Add(item, depth + 1));
  }
  if (description.has_dict()) return MakeDict(items);
  if (description.has_tuple()) return Value(c10::ivalue::Tuple::create(std::move(items)));
  c10::impl::GenericList list(CommonType(items));
  for (Value& item : items) list.push_back(std::move(item));
  return Value(list);
}

absl::Status ValueReader::Fill(std::string_view piece) {
  while (!piece.empty()) {
    if (next_ == tensors_.size()) return BadInput("there is more data than the tensors' shapes call for");
    const at::Tensor& tensor = tensors_[next_];
    const std::string_view taken = piece.substr(0, tensor.nbytes() - filled_);
    if (tensor.scalar_type() == at::kBool && !std::ranges::all_of(taken, [](char byte) { return (byte & ~1) == 0; }))
      return BadInput("a bool tensor holds a byte other than 0 and 1");
    std::memcpy(static_cast<char*>(tensor.mutable_data_ptr()) + filled_, taken.data(), taken.size());
    piece.remove_prefix(taken.size());
    filled_ = (filled_ + taken.size()) % tensor.nbytes();
    if (filled_ == 0) ++next_;
  }
  return absl::OkStatus();
}

absl::Status ValueReader::Finish() const {
  if (next_ == tensors_.size()) return absl::OkStatus();
  return BadInput("the data ends ", Count(static_cast<int64_t>(filled_), "byte"), " into a tensor of shape [",
                  absl::StrJoin(tensors_[next_].sizes(), ", "), "], which has ", tensors_[next_].nbytes());
}

size_t ValueReader::Hash() const {
  size_t hash = 0;
  for (const at::Tensor& tensor : tensors_) hash = HashNumber(hash, std::hash<std::string_view>()(BytesOf(tensor)));
  return hash;
}

}  // namespace sluice
