// Reads the rows of a table in text, as spreadsheets save it.

#ifndef SLUICE_DATA_FORMATS_CSV_RECORDS_H_
#define SLUICE_DATA_FORMATS_CSV_RECORDS_H_

#include <filesystem>

#include "absl/status/status.h"
#include "sluice/data/formats/record.h"

namespace sluice {

// The header is the first row that names the most fields, and it shows the separator: a comma, semicolon, tab or bar.
// Rows above it and empty rows are skipped. Every cell is a string, or null if its row ends before it.
absl::Status ReadCsvRecords(const std::filesystem::path& path, const RecordSink& sink);

}  // namespace sluice

#endif  // SLUICE_DATA_FORMATS_CSV_RECORDS_H_
