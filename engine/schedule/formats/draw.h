#ifndef SLUICE_ENGINE_SCHEDULE_FORMATS_DRAW_H_
#define SLUICE_ENGINE_SCHEDULE_FORMATS_DRAW_H_

#include <string>

#include "sluice/engine/schedule/schedule.h"
#include "sluice/engine/schedule/simulator.h"

namespace sluice {

// Draws a row per rank with time running right, wrapped to `width` columns. An action is its letter and microbatch,
// after its stage where a rank has several, and dots are idle time. A long step is squeezed until only letters remain.
std::string DrawTimeline(const Schedule& schedule, const Timeline& timeline, int width, bool colour);

// The same as an SVG picture.
std::string DrawSvg(const Schedule& schedule, const Timeline& timeline, std::string_view title);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_FORMATS_DRAW_H_
