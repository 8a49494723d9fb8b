// Draws a simulated schedule as text or as SVG.

#ifndef SLUICE_ENGINE_SCHEDULE_FORMATS_DRAW_H_
#define SLUICE_ENGINE_SCHEDULE_FORMATS_DRAW_H_

#include <string>
#include <string_view>

#include "sluice/engine/schedule/schedule.h"
#include "sluice/engine/schedule/simulator.h"

namespace sluice {

// Draws a row per rank with time running right, wrapped to `width` columns. An action is labelled with its letter and
// microbatch, preceded by its stage if ranks have several stages. Dots are idle time. A long step is compressed until
// only the letters remain.
std::string DrawTimeline(const Schedule& schedule, const Timeline& timeline, int width, bool colour);

// Like DrawTimeline(), but returns an SVG document.
std::string DrawSvg(const Schedule& schedule, const Timeline& timeline, std::string_view title);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_FORMATS_DRAW_H_
