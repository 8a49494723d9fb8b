#include "sluice/data/formats/json_records.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "sluice/base/status.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

class Splitter {
 public:
  Splitter(const std::filesystem::path& path, const RecordSink& sink) : path_(path), sink_(sink) {}

  absl::Status Add(std::string_view block) {
    const std::string_view start = absl::StripLeadingAsciiWhitespace(block);
    if (!by_lines_ && !start.empty()) {
      const size_t line_end = start.find_first_of("\r\n");
      const std::string_view line = absl::StripTrailingAsciiWhitespace(start.substr(0, line_end));
      const bool goes_on = start[0] == '{' && line_end != std::string_view::npos &&
                           std::string_view("{[,").find(line.back()) != std::string_view::npos && !line.ends_with("},");
      by_lines_ = start[0] != '[' && !goes_on;
    }
    SLUICE_RETURN_IF_ERROR(by_lines_.value_or(true) ? AddLines(block) : AddValues(block));
    return CheckSize();
  }

  absl::Status Finish() {
    if (depth_ > 0 || in_array_)
      return BadInput(Here(), ": not valid JSON: the file ends inside ", depth_ > 0 ? "this object" : "its array");
    return Emit();
  }

 private:
  std::string Here() const { return place_.In(path_); }

  absl::Status CheckSize() const {
    return text_.size() > kMaxRecordBytes ? BadInput(Here(), ": longer than the limit of 64 MiB") : absl::OkStatus();
  }

  absl::Status Emit() {
    SLUICE_RETURN_IF_ERROR(CheckSize());
    std::string text = std::exchange(text_, {});
    const size_t bytes = text.size();
    return absl::StripAsciiWhitespace(text).empty()
               ? absl::OkStatus()
               : sink_.take({.place = place_, .json = std::move(text), .bytes = bytes});
  }

  absl::Status AddLines(std::string_view block) {
    while (true) {
      const size_t end = std::ranges::find_if(block, [](char c) { return c == '\n' || c == '\r'; }) - block.begin();
      text_ += block.substr(0, end);
      place_.number = line_;
      if (end == block.size()) return absl::OkStatus();
      SLUICE_RETURN_IF_ERROR(Emit());
      ++line_;
      block.remove_prefix(end + 1);
    }
  }

  absl::Status AddValues(std::string_view block) {
    for (const char next : block) {
      line_ += next == '\n' ? 1 : 0;
      if (depth_ == 0) SLUICE_RETURN_IF_ERROR(Between(next));
      if (depth_ == 0 && next != '{') continue;
      text_ += next;
      if (std::exchange(escaped_, false)) continue;
      escaped_ = in_string_ && next == '\\';
      in_string_ = in_string_ != (next == '"');
      if (in_string_) continue;
      depth_ += next == '{' ? 1 : next == '}' ? -1 : 0;
      if (depth_ == 0) SLUICE_RETURN_IF_ERROR(Emit());
    }
    return absl::OkStatus();
  }

  // Takes a character that is outside all objects, or starts one.
  absl::Status Between(char next) {
    if (next == '{') {
      // In an array that is all on one line, a line number would say nothing.
      place_ = {line_ == 1 && in_array_ ? ++rows_ : line_, line_ == 1 && in_array_};
    } else if (next == (in_array_ ? ']' : '[')) {
      in_array_ = !in_array_;
    } else if (next != ',' && !absl::ascii_isspace(next)) {
      return BadInput(path_.string(), ":", line_, ": expected a JSON object for each example");
    }
    return absl::OkStatus();
  }

  const std::filesystem::path& path_;
  const RecordSink& sink_;
  // Unset until the file's first character is known.
  std::optional<bool> by_lines_;
  // The record so far.
  std::string text_;
  RecordPlace place_;
  int64_t line_ = 1;
  int64_t rows_ = 0;
  int64_t depth_ = 0;
  bool in_array_ = false;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace

absl::Status ReadJsonRecords(const std::filesystem::path& path, const RecordSink& sink) {
  Splitter splitter(path, sink);
  SLUICE_RETURN_IF_ERROR(ForEachBlock(path, [&](std::string_view block, int64_t bytes) {
    sink.progress.Add(bytes);
    return splitter.Add(block);
  }));
  return splitter.Finish();
}

}  // namespace sluice
