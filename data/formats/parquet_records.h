// Reads the rows of a Parquet file.

#ifndef SLUICE_DATA_FORMATS_PARQUET_RECORDS_H_
#define SLUICE_DATA_FORMATS_PARQUET_RECORDS_H_

#include <filesystem>

#include "absl/status/status.h"
#include "sluice/data/formats/record.h"

namespace sluice {

absl::Status ReadParquetRecords(const std::filesystem::path& path, const RecordSink& sink);

}  // namespace sluice

#endif  // SLUICE_DATA_FORMATS_PARQUET_RECORDS_H_
