// One example of a data file, before it is interpreted.

#ifndef SLUICE_DATA_FORMATS_RECORD_H_
#define SLUICE_DATA_FORMATS_RECORD_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "sluice/base/json.h"
#include "sluice/base/progress_meter.h"

namespace sluice {

inline constexpr size_t kMaxRecordBytes = size_t{64} << 20;

// Where a record stands in its file.
struct RecordPlace {
  // Returns "data.jsonl:3" or "data.csv: row 3", or only the path if `number` is 0.
  std::string In(const std::filesystem::path& path) const {
    return number == 0 ? path.string() : absl::StrCat(path.string(), is_row ? ": row " : ":", number);
  }

  int64_t number : 63 = 0;
  // Whether the number counts rows, and not lines.
  bool is_row : 1 = false;
};

struct Record {
  RecordPlace place;
  // The record as JSON text, or if that is empty, as a value.
  std::string json;
  OrderedJson value;
  // About how many bytes it holds.
  size_t bytes = 0;
  // Whether the format fills the fields that an object lacks with nulls, as Parquet does.
  bool padded = false;
};

// What a reader of records works with.
struct RecordSink {
  // Takes each record in turn.
  absl::FunctionRef<absl::Status(Record)> take;
  // Returns how many of a row's cells are names of an example's fields, which tells a table's header from its title.
  absl::FunctionRef<int(const std::vector<std::string>& cells)> count_known;
  // Counts the file's bytes.
  ProgressMeter& progress;
  // A path that the reader may write to.
  std::filesystem::path scratch;
};

}  // namespace sluice

#endif  // SLUICE_DATA_FORMATS_RECORD_H_
