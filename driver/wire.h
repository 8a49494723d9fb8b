// Values as driver.proto carries them: a description, and the tensors' bytes in pieces.

#ifndef SLUICE_DRIVER_WIRE_H_
#define SLUICE_DRIVER_WIRE_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "sluice/comm/value.h"
#include "sluice/proto/driver.pb.h"

namespace sluice {

// An unlisted dtype goes by LibTorch's name for it, which no reader takes.
void DescribeTensor(at::ScalarType dtype, at::IntArrayRef shape, v1::Tensor& out);
absl::StatusOr<at::ScalarType> DtypeOf(const v1::Tensor& tensor);

class ValueWriter {
 public:
  // Describes a value, and keeps its tensors for WritePieces(). Bad input if the protocol has no form for it.
  absl::Status Add(const Value& value, v1::Value& out);

  // Gives `write` the bytes so far, in at least one piece, until that returns false.
  void WritePieces(absl::FunctionRef<bool(std::string_view)> write) const;

 private:
  absl::Status Add(const Value& value, int depth, v1::Value& out);

  std::vector<at::Tensor> tensors_;
};

// Whatever is wrong with what it is given is bad input.
class ValueReader {
 public:
  explicit ValueReader(int64_t max_bytes) : room_(max_bytes) {}

  // Returns the value, with CPU tensors that Fill() has yet to fill.
  absl::StatusOr<Value> Add(const v1::Value& description) { return Add(description, 0); }
  absl::StatusOr<Value> Add(const v1::Tensor& description);

  absl::Status Fill(std::string_view piece);

  // Once all pieces have come.
  absl::Status Finish() const;

  // Of the bytes, however they were cut.
  size_t Hash() const;

 private:
  absl::StatusOr<Value> Add(const v1::Value& description, int depth);

  int64_t room_;
  std::vector<at::Tensor> tensors_;
  // The tensor being filled, and how many of its bytes are.
  size_t next_ = 0;
  size_t filled_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_DRIVER_WIRE_H_
