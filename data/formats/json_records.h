// Splits a JSON file into records, in constant memory.

#ifndef SLUICE_DATA_FORMATS_JSON_RECORDS_H_
#define SLUICE_DATA_FORMATS_JSON_RECORDS_H_

#include <filesystem>

#include "absl/status/status.h"
#include "sluice/data/formats/record.h"

namespace sluice {

// Reads an object on each line, an array of objects, or objects that span several lines, whichever the file starts
// with.
absl::Status ReadJsonRecords(const std::filesystem::path& path, const RecordSink& sink);

}  // namespace sluice

#endif  // SLUICE_DATA_FORMATS_JSON_RECORDS_H_
