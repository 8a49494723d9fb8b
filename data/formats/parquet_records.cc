#include "sluice/data/formats/parquet_records.h"

#include <algorithm>
#include <cstdint>
#include <system_error>
#include <utility>
#include <vector>

#include "sluice/base/status.h"
#include "sluice/data/formats/database.h"

namespace sluice {

namespace {

// DuckDB reads up to 100,000 rows ahead, however long they are. So each query takes only as many row groups as make up
// this many bytes.
constexpr int64_t kPortionBytes = int64_t{4} << 20;

// Appends the number of the row after each portion to `ends`.
absl::Status FindPortions(const Database& database, const std::filesystem::path& path, std::vector<int64_t>& ends) {
  int64_t bytes = kPortionBytes;
  return database.Query(
      "SELECT any_value(row_group_num_rows), sum(total_uncompressed_size)::BIGINT FROM parquet_metadata($1) "
      "GROUP BY row_group_id ORDER BY row_group_id",
      path, [&](const OrderedJson& group, size_t) {
        if (!group.front().is_number() || !group.back().is_number()) return BadInput("a row group has no size");
        if (bytes >= kPortionBytes) ends.push_back(ends.empty() ? 0 : ends.back());
        bytes = (bytes >= kPortionBytes ? 0 : bytes) + std::clamp<int64_t>(group.back(), 0, kPortionBytes);
        ends.back() += std::clamp<int64_t>(group.front(), 0, INT32_MAX);
        return absl::OkStatus();
      });
}

}  // namespace

absl::Status ReadParquetRecords(const std::filesystem::path& path, const RecordSink& sink) {
  SLUICE_ASSIGN_OR_RETURN(const Database database, Database::Open());
  int64_t promised = 0;
  absl::Status read =
      database.Query("SELECT num_rows FROM parquet_file_metadata($1)", path, [&](const OrderedJson& row, size_t) {
        promised = row.front();
        return absl::OkStatus();
      });
  std::vector<int64_t> ends;
  if (read.ok()) read = FindPortions(database, path, ends);
  std::error_code ignored;
  const auto size = static_cast<double>(file_size(path, ignored));
  const auto bytes_of = [&](int64_t rows) {
    return static_cast<int64_t>(size * static_cast<double>(rows) / static_cast<double>(std::max(rows, promised) + 1));
  };
  int64_t rows = 0;
  absl::Status taken;
  for (size_t i = 0; i < ends.size() && read.ok(); ++i) {
    read = database.Query(
        absl::StrCat("SELECT * EXCLUDE (file_row_number) FROM read_parquet($1, hive_partitioning = false, "
                     "file_row_number = true) WHERE file_row_number >= ",
                     rows, " AND file_row_number < ", ends[i]),
        path, [&](OrderedJson row, size_t bytes) {
          sink.progress.Add(bytes_of(rows + 1) - bytes_of(rows));
          return taken = sink.take({.place = {++rows, true}, .value = std::move(row), .bytes = bytes, .padded = true});
        });
  }
  SLUICE_RETURN_IF_ERROR(taken);
  if (read.ok() && rows != promised) read = BadInput("only ", rows, " of its ", promised, " rows can be read");
  return WithContext(read, path.string() + ": damaged, or not Parquet");
}

}  // namespace sluice
