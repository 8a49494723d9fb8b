#include "sluice/engine/schedule/formats/csv.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "sluice/base/status.h"
#include "sluice/engine/schedule/compile.h"

namespace sluice {
namespace {

constexpr int kLargestNumber = 65535;
constexpr std::string_view kDigits = "0123456789";

absl::Status ParseAction(std::string_view text, std::vector<Action>& list) {
  text = absl::StripAsciiWhitespace(text);
  const size_t start = std::min(text.size(), text.find_first_not_of(kDigits));
  const std::string_view word = text.substr(start, text.find_first_of(kDigits, start) - start);
  if (text.empty() || word == "REDUCE_GRAD" || word == "UNSHARD" || word == "RESHARD") return absl::OkStatus();
  if (word.starts_with("SEND_") || word.starts_with("RECV_"))
    return BadInput("is a transfer; save the schedule in the compute_only format");
  Action action;
  const size_t kind = word.size() == 1 ? std::string_view("FBIW").find(word[0]) : std::string_view::npos;
  if (kind == std::string_view::npos || !absl::SimpleAtoi(text.substr(0, start), &action.stage) ||
      !absl::SimpleAtoi(text.substr(start + 1), &action.microbatch)) {
    return BadInput("is not an action; write the stage, one of F, B, I and W, and the microbatch, as in 2I0");
  }
  if (std::max(action.stage, action.microbatch) > kLargestNumber)
    return BadInput("has a number above ", kLargestNumber);
  action.kind = static_cast<ActionKind>(kind);
  list.push_back(action);
  return absl::OkStatus();
}

// Splits a row at commas, tabs and semicolons, except inside the parentheses of an OVERLAP_F_B cell.
std::vector<std::string> CellsOf(std::string_view row) {
  std::vector<std::string> cells(1);
  bool inside = false;
  for (const char c : row) {
    inside = c == '(' || (inside && c != ')');
    if (!inside && (c == ',' || c == ';' || c == '\t')) {
      cells.emplace_back();
    } else if (c != '"') {
      cells.back() += absl::ascii_toupper(c);
    }
  }
  return cells;
}

absl::Status ParseCell(std::string_view cell, std::vector<Action>& list) {
  cell = absl::StripAsciiWhitespace(cell);
  if (cell.starts_with('(') && absl::ConsumeSuffix(&cell, ")OVERLAP_F_B")) cell.remove_prefix(1);
  for (const std::string_view part : absl::StrSplit(cell, ';')) SLUICE_RETURN_IF_ERROR(ParseAction(part, list));
  return absl::OkStatus();
}

}  // namespace

std::string ToCsv(const Schedule& schedule) {
  std::string csv;
  for (const std::vector<Action>& list : schedule.actions) {
    absl::StrAppend(
        &csv, absl::StrJoin(list, ",", [](std::string* out, const Action& action) { *out += action.Code(); }), "\n");
  }
  return csv;
}

absl::StatusOr<ScheduleFamily> ParseCsv(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) return BadInput("not plain text; save it as UTF-8");
  text = absl::StripPrefix(text, "\xEF\xBB\xBF");
  Schedule schedule;
  for (int line = 1;
       const std::string_view row : absl::StrSplit(text, text.find('\n') == std::string_view::npos ? '\r' : '\n')) {
    std::vector<Action> list;
    for (int column = 1; const std::string& cell : CellsOf(row)) {
      const absl::Status status = ParseCell(cell, list);
      if (!status.ok())
        return BadInput("line ", line, ", cell ", column, ": \"", cell.substr(0, 40), "\" ", status.message());
      ++column;
    }
    for (const Action& action : list) {
      schedule.microbatches = std::max(schedule.microbatches, action.microbatch + 1);
      schedule.stage_ranks.resize(std::max(schedule.stages(), action.stage + 1), -1);
      if (schedule.stage_ranks[action.stage] < 0) schedule.stage_ranks[action.stage] = schedule.ranks();
    }
    if (!list.empty()) schedule.actions.push_back(std::move(list));
    ++line;
  }
  if (const auto missing = std::ranges::find(schedule.stage_ranks, -1); missing != schedule.stage_ranks.end()) {
    return BadInput("no row has stage ", missing - schedule.stage_ranks.begin());
  }
  SLUICE_RETURN_IF_ERROR(Compile(schedule, Costs::Unit(schedule.stages())).status());
  const auto order = [schedule](int microbatches) { return FirstMicrobatches(schedule, microbatches).actions; };
  return ScheduleFamily{schedule.stage_ranks, order, schedule.microbatches};
}

}  // namespace sluice
