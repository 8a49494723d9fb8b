#include "sluice/data/formats/csv_records.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/data/formats/database.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr int kRowsSearched = 50;
constexpr size_t kMaxColumns = 4096;
// Stands for the separator of a table with one column, whose cells a spreadsheet may not have quoted.
constexpr char kNoSeparator = '\x1F';

// DuckDB keeps all of a CSV file in memory if cells may hold line breaks, so it gets portions of about this size.
constexpr size_t kPortionBytes = size_t{2} << 20;
// A row that is added at the end of a portion. If it does not come back, a quote has swallowed it.
constexpr char kLastRow[] = "\x1E";

struct Header {
  std::vector<std::string> names;
  char separator = kNoSeparator;
  int64_t row = 0;
  // The offset of the row after it.
  size_t end = 0;
  int known = 0;
};

std::vector<std::string> CellsOf(std::string_view line, char separator) {
  std::vector<std::string> cells(1);
  for (bool quoted = false; const char next : line) {
    quoted = quoted != (next == '"');
    if (next == separator && !quoted) {
      cells.emplace_back();
    } else if (next != '"') {
      cells.back() += next;
    }
  }
  for (std::string& cell : cells) absl::StripAsciiWhitespace(&cell);
  return cells;
}

absl::StatusOr<Header> FindHeader(std::string_view start, const RecordSink& sink) {
  Header best;
  for (size_t begin = 0, row = 1; begin < start.size() && row <= kRowsSearched && best.known < 2; ++row) {
    const size_t end = std::min(start.find('\n', begin), start.size());
    for (const char separator : {kNoSeparator, ',', ';', '\t', '|'}) {
      std::vector<std::string> cells = CellsOf(start.substr(begin, end - begin), separator);
      const int known = sink.count_known(cells);
      // Only a title of one cell, such as "Text", gives way to a later row.
      if (known > best.known &&
          (best.known == 0 || best.row == row || best.names.size() - std::ranges::count(best.names, "") == 1))
        best = {std::move(cells), separator, static_cast<int64_t>(row), end + 1, known};
    }
    begin = end + 1;
  }
  if (best.known == 0) {
    const std::string_view text = absl::StripLeadingAsciiWhitespace(start);
    return BadInput("no row names the columns of an example, such as text, or prompt and completion; the first is \"",
                    text.substr(0, std::min<size_t>(text.find('\n'), 200)),
                    "\"; add a header, or map its names with data.columns");
  }
  if (best.names.size() > kMaxColumns) return BadInput("has more than the limit of ", kMaxColumns, " columns");
  return best;
}

// Finds the line ends that are outside quotes, in text that grows.
class RowEnds {
 public:
  // Returns the length of the whole rows at the start of `text`.
  size_t Scan(std::string_view text, char separator) {
    for (; scanned_ < text.size(); ++scanned_) {
      const char next = text[scanned_];
      const bool toggles = next == '"' && (quoted_ || may_open_);
      quoted_ = quoted_ != toggles;
      may_open_ = toggles || next == separator || next == '\n' || (may_open_ && next == ' ');
      if (next == '\n' && !quoted_) whole_ = scanned_ + 1;
    }
    return whole_;
  }

  // Call this when the whole rows have been removed from the text.
  void Drop() { scanned_ -= std::exchange(whole_, 0); }

 private:
  size_t scanned_ = 0;
  size_t whole_ = 0;
  bool quoted_ = false;
  // Whether a quote here would start a quoted cell, or is the second of a doubled quote.
  bool may_open_ = true;
};

// Has DuckDB read `rows`, which are plain UTF-8, and gives them to the sink. `place` is that of the row before them.
absl::Status ReadRows(const Database& database, const fs::path& path, const Header& header, std::string_view rows,
                      RecordPlace& place, const RecordSink& sink) {
  SLUICE_ASSIGN_OR_RETURN(OutputFile copy, OutputFile::Create(sink.scratch));
  SLUICE_RETURN_IF_ERROR(copy.Append(rows));
  SLUICE_RETURN_IF_ERROR(copy.Append(absl::StrCat(kLastRow, "\n")));
  // One column more than the header has catches a row with too many cells.
  const size_t width = header.names.size();
  std::string columns;
  for (size_t i = 0; i <= width; ++i) absl::StrAppend(&columns, i == 0 ? "" : ", ", "'c", i, "': 'VARCHAR'");
  const size_t room = rows.size() + 1024;
  const std::string sql = absl::StrCat(
      "SELECT * FROM read_csv($1, auto_detect = false, header = false, parallel = false, hive_partitioning = false, "
      "compression = 'none', null_padding = true, nullstr = '\x1D', quote = '\"', escape = '\"', delim = '",
      std::string(1, header.separator), "', max_line_size = ", room, ", buffer_size = ", room, ", columns = {", columns,
      "})");
  absl::Status taken;
  bool ended = false;
  const absl::Status read = database.Query(sql, sink.scratch, [&](OrderedJson row, size_t bytes) {
    ended = ended || row.front() == kLastRow;
    if (ended) return absl::OkStatus();
    ++place.number;
    if (std::ranges::all_of(row, [](const OrderedJson& cell) {
          return cell.is_null() || absl::StripAsciiWhitespace(cell.get_ref<const std::string&>()).empty();
        }))
      return absl::OkStatus();
    OrderedJson::object_t named;
    for (size_t i = 0; OrderedJson& cell : row) {
      // Spreadsheets pad a table on the right, and pandas puts an index without a name on its left.
      const bool unnamed = i == width || header.names[i].empty();
      if (unnamed && !cell.is_null() && !cell.get_ref<const std::string&>().empty() && !named.empty())
        return taken =
                   BadInput(place.In(path),
                            ": has more cells than the header; put a cell in double quotes if it holds the separator");
      if (!unnamed) named.emplace_back(header.names[i], std::move(cell));
      ++i;
    }
    return taken = sink.take({.place = place, .value = std::move(named), .bytes = bytes});
  });
  SLUICE_RETURN_IF_ERROR(taken);
  if (read.ok() && ended) return absl::OkStatus();
  return BadInput(path.string(), ": a row after row ", place.number,
                  " has more cells than the header, or a quote that does not end with its cell",
                  read.ok() ? "" : absl::StrCat(" (", read.message(), ")"));
}

}  // namespace

absl::Status ReadCsvRecords(const fs::path& path, const RecordSink& sink) {
  SLUICE_ASSIGN_OR_RETURN(const Database database, Database::Open());
  std::optional<Header> header;
  RecordPlace place;
  RowEnds ends;
  std::string text;
  bool ends_with_cr = false;
  const auto flush = [&](bool last) {
    if (!header) ends_with_cr = text.find('\r') < text.find('\n');
    if (ends_with_cr) std::ranges::replace(text, '\r', '\n');
    if (!header) {
      if (absl::StripAsciiWhitespace(text).empty()) return absl::OkStatus();
      const absl::StatusOr<Header> found = FindHeader(text, sink);
      SLUICE_RETURN_IF_ERROR(WithContext(found.status(), path.string()));
      text.erase(0, header.emplace(*found).end);
      place = {header->row, true};
    }
    const size_t whole = last ? text.size() : ends.Scan(text, header->separator);
    if (whole > 0)
      SLUICE_RETURN_IF_ERROR(ReadRows(database, path, *header, std::string_view(text).substr(0, whole), place, sink));
    text.erase(0, whole);
    ends.Drop();
    return absl::OkStatus();
  };
  size_t enough = kPortionBytes;
  SLUICE_RETURN_IF_ERROR(ForEachBlock(path, [&](std::string_view block, int64_t stored) {
    sink.progress.Add(stored);
    text += block;
    if (text.size() < enough) return absl::OkStatus();
    SLUICE_RETURN_IF_ERROR(flush(/*last=*/false));
    enough = text.size() + kPortionBytes;
    if (text.size() <= kMaxRecordBytes) return absl::OkStatus();
    return BadInput(path.string(), ": the row after row ", place.number, " is longer than the limit of ",
                    kMaxRecordBytes >> 20, " MiB, or has a quote that does not end with its cell");
  }));
  text += '\n';
  return flush(/*last=*/true);
}

}  // namespace sluice
