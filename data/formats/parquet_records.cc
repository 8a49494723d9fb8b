#include "sluice/data/formats/parquet_records.h"

#include <algorithm>
#include <cstdint>
#include <system_error>
#include <utility>

#include "sluice/base/status.h"
#include "sluice/data/formats/database.h"

namespace sluice {

absl::Status ReadParquetRecords(const std::filesystem::path& path, const RecordSink& sink) {
  SLUICE_ASSIGN_OR_RETURN(const Database database, Database::Open());
  int64_t promised = 0;
  absl::Status read =
      database.Query("SELECT num_rows FROM parquet_file_metadata($1)", path, [&](const OrderedJson& row, size_t) {
        promised = row.front();
        return absl::OkStatus();
      });
  std::error_code ignored;
  const auto size = static_cast<double>(file_size(path, ignored));
  const auto bytes_of = [&](int64_t rows) {
    return static_cast<int64_t>(size * static_cast<double>(rows) / static_cast<double>(std::max(rows, promised) + 1));
  };
  int64_t rows = 0;
  absl::Status taken;
  if (read.ok()) {
    read = database.Query(
        "SELECT * FROM read_parquet($1, hive_partitioning = false)", path, [&](OrderedJson row, size_t bytes) {
          sink.progress.Add(bytes_of(rows + 1) - bytes_of(rows));
          return taken = sink.take({.place = {++rows, true}, .value = std::move(row), .bytes = bytes, .padded = true});
        });
  }
  SLUICE_RETURN_IF_ERROR(taken);
  if (read.ok() && rows != promised) read = BadInput("only ", rows, " of its ", promised, " rows can be read");
  return WithContext(read, path.string() + ": damaged, or not Parquet");
}

}  // namespace sluice
