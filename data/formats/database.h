// Runs queries in DuckDB, which reads CSV and Parquet for us.

#ifndef SLUICE_DATA_FORMATS_DATABASE_H_
#define SLUICE_DATA_FORMATS_DATABASE_H_

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice {

// A database in memory, which loads no extensions and uses one thread. Every error is bad input.
class Database {
 public:
  using RowHandler = absl::FunctionRef<absl::Status(OrderedJson row, size_t bytes)>;

  static absl::StatusOr<Database> Open();

  // Runs `sql` with `file` as its parameter $1, and streams the rows to `handle`, each as an object with about its
  // size. Values of other types than JSON has, such as dates, become null.
  absl::Status Query(const std::string& sql, const std::filesystem::path& file, RowHandler handle) const;

 private:
  struct Handles;

  std::shared_ptr<Handles> handles_;
};

}  // namespace sluice

#endif  // SLUICE_DATA_FORMATS_DATABASE_H_
