// Serializes values in driver.proto's wire format: a description, followed by the tensors' bytes in pieces.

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

// Writes a dtype and a shape to `out`. A dtype that driver.proto does not list gets LibTorch's name for it, which
// DtypeOf() rejects.
void DescribeTensor(at::ScalarType dtype, at::IntArrayRef shape, v1::Tensor& out);
absl::StatusOr<at::ScalarType> DtypeOf(const v1::Tensor& tensor);

class ValueWriter {
 public:
  // Writes a value's description to `out`, and keeps its tensors for WritePieces(). Returns kInvalidArgument if the
  // protocol cannot represent the value.
  absl::Status Add(const Value& value, v1::Value& out);

  // Passes the bytes of all added tensors to `write`, in pieces of at most 1 MiB. Calls `write` at least once, and
  // stops early if it returns false.
  void WritePieces(absl::FunctionRef<bool(std::string_view)> write) const;

 private:
  absl::Status Add(const Value& value, int depth, v1::Value& out);

  std::vector<at::Tensor> tensors_;
};

// Rebuilds values from their descriptions and the pieces of their bytes. Malformed input gives kInvalidArgument.
class ValueReader {
 public:
  explicit ValueReader(int64_t max_bytes) : room_(max_bytes) {}

  // Returns the described value. Its CPU tensors are uninitialized until Fill() has received their bytes.
  absl::StatusOr<Value> Add(const v1::Value& description) { return Add(description, 0); }
  absl::StatusOr<Value> Add(const v1::Tensor& description);

  // Copies the next piece of bytes into the added tensors.
  absl::Status Fill(std::string_view piece);

  // Call this after the last piece. Returns an error unless every tensor has been filled.
  absl::Status Finish() const;

  // Returns a hash of the tensors' bytes, which does not depend on how they were split into pieces.
  size_t Hash() const;

 private:
  absl::StatusOr<Value> Add(const v1::Value& description, int depth);

  int64_t room_;
  std::vector<at::Tensor> tensors_;
  // The index of the tensor being filled, and how many of its bytes have been filled.
  size_t next_ = 0;
  size_t filled_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_DRIVER_WIRE_H_
