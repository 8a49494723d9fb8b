#include "sluice/engine/schedule/draw.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace sluice {
namespace {

constexpr int kMaxBands = 4;
// Black on blue, green, cyan and yellow, by ActionKind.
constexpr std::array<std::string_view, 4> kColours = {"\033[30;104m", "\033[30;102m", "\033[30;106m", "\033[30;103m"};
constexpr std::string_view kPlain = "\033[0m";

struct Cell {
  char character = '.';
  std::string_view colour = kPlain;
};

std::string Label(const Schedule& schedule, const Action& action) {
  return schedule.stages() > schedule.ranks() ? action.Code() : action.Letter() + absl::StrCat(action.microbatch);
}

// Columns per unit of time: enough for every label and a gap, if that fits in `max_columns`.
double Scale(const Schedule& schedule, const Timeline& timeline, int max_columns) {
  double scale = 0;
  for (const Timeline::Entry& entry : timeline.entries) {
    if (entry.end == entry.start) continue;
    scale = std::max(scale, static_cast<double>(Label(schedule, entry.action).size() + 1) / (entry.end - entry.start));
  }
  return std::min(scale, max_columns / timeline.makespan);
}

}  // namespace

std::string DrawTimeline(const Schedule& schedule, const Timeline& timeline, int width, bool colour) {
  const int digits = static_cast<int>(absl::StrCat(schedule.ranks() - 1).size());
  const int band = std::max(20, width - digits - 7);
  const double scale = Scale(schedule, timeline, band * kMaxBands);
  const auto column = [&](double time) { return static_cast<int>(std::lround(time * scale)); };
  const int columns = column(timeline.makespan);

  std::vector rows(schedule.ranks(), std::vector<Cell>(columns));
  for (const Timeline::Entry& entry : timeline.entries) {
    const int first = column(entry.start);
    const size_t length = column(entry.end) - first;
    std::string text = Label(schedule, entry.action);
    const bool fits = text.size() <= length;
    if (!fits) text.clear();
    if (fits && text.size() < length) text.append(length - text.size() - 1, colour ? ' ' : '-').push_back(' ');
    text.resize(length, entry.action.Letter());
    for (size_t i = 0; i < length; ++i)
      rows[entry.rank][first + i] = {text[i], kColours[static_cast<int>(entry.action.kind)]};
  }

  std::string picture;
  for (int first = 0; first < columns; first += band) {
    if (first > 0) picture += '\n';
    for (int rank = 0; rank < schedule.ranks(); ++rank) {
      absl::StrAppendFormat(&picture, "rank %*d  ", digits, rank);
      std::string_view current = kPlain;
      for (int i = first; i < std::min(first + band, columns); ++i) {
        if (colour && rows[rank][i].colour != current) picture += current = rows[rank][i].colour;
        picture += rows[rank][i].character;
      }
      absl::StrAppend(&picture, current == kPlain ? "" : kPlain, "\n");
    }
  }
  return picture;
}

}  // namespace sluice
