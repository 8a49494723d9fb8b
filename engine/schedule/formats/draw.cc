#include "sluice/engine/schedule/formats/draw.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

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

std::string DrawSvg(const Schedule& schedule, const Timeline& timeline, std::string_view title) {
  constexpr int kLeft = 56;
  constexpr int kTop = 30;
  constexpr int kRow = 26;
  constexpr int kWidth = 1000;
  // Fill colours by ActionKind: a light and a dark one, which alternate between a rank's stages.
  constexpr std::array<std::array<const char*, 2>, 4> kFills = {
      {{"#a8cdf0", "#5f9fdc"}, {"#b5e0a8", "#6fba5c"}, {"#a5e3dd", "#4fb8ae"}, {"#fbe09a", "#efb93f"}}};
  constexpr std::array kNames = {"forward", "backward", "input gradient", "weight gradient"};
  const int bottom = kTop + kRow * schedule.ranks();
  std::string svg = absl::StrFormat(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 %d %d\" font-family=\"sans-serif\" font-size=\"12\">\n"
      "<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n<text x=\"%d\" y=\"19\" "
      "font-weight=\"bold\">%s</text>\n",
      kLeft + kWidth + 8, bottom + 32, kLeft, absl::StrReplaceAll(title, {{"&", "&amp;"}, {"<", "&lt;"}}));
  for (int rank = 0; rank < schedule.ranks(); ++rank)
    absl::StrAppendFormat(&svg, "<text x=\"6\" y=\"%d\">rank %d</text>\n", kTop + kRow * rank + 16, rank);
  const double scale = timeline.makespan > 0 ? kWidth / timeline.makespan : 0;
  for (const auto& [action, rank, start, end] : timeline.entries) {
    const double width = (end - start) * scale;
    absl::StrAppendFormat(&svg,
                          "<rect x=\"%.2f\" y=\"%d\" width=\"%.2f\" height=\"%d\" fill=\"%s\"><title>%s</title></rect>",
                          kLeft + start * scale, kTop + kRow * rank, width - std::min(1.0, width / 8), kRow - 3,
                          kFills[static_cast<int>(action.kind)][action.stage / schedule.ranks() % 2], action.Code());
    if (const std::string number = absl::StrCat(action.microbatch);
        width > 7.0 * static_cast<double>(number.size()) + 1) {
      absl::StrAppendFormat(&svg, "<text x=\"%.1f\" y=\"%d\" text-anchor=\"middle\">%s</text>",
                            kLeft + start * scale + width / 2, kTop + kRow * rank + 16, number);
    }
    svg += "\n";
  }
  for (int kind = 0; kind < std::ssize(kNames); ++kind) {
    absl::StrAppendFormat(
        &svg, "<rect x=\"%d\" y=\"%d\" width=\"14\" height=\"14\" fill=\"%s\"/><text x=\"%d\" y=\"%d\">%s</text>\n",
        kLeft + 130 * kind, bottom + 8, kFills[kind][0], kLeft + 130 * kind + 19, bottom + 19, kNames[kind]);
  }
  return absl::StrCat(
      svg, absl::StrFormat("<text x=\"%d\" y=\"%d\">Numbers are microbatches.%s</text>\n</svg>\n", kLeft + 540,
                           bottom + 19, schedule.stages() > schedule.ranks() ? " Darker: a rank's second stage." : ""));
}

}  // namespace sluice
