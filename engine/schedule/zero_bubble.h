// Zero-bubble schedules, which split the backward pass and fill idle time with weight gradients.

#ifndef SLUICE_ENGINE_SCHEDULE_ZERO_BUBBLE_H_
#define SLUICE_ENGINE_SCHEDULE_ZERO_BUBBLE_H_

#include "sluice/engine/schedule/family.h"

namespace sluice {

// ZB-H1 of Qi et al., "Zero Bubble Pipeline Parallelism": 1F1B, in which rank r runs each W r microbatches late.
ScheduleFamily ZeroBubbleH1(int ranks);

// ZeroBubbleV(), VHalf() and DualPipeV() place two stages on each rank in a V, so that the first rank also has the last
// stage.

// ZB-V of Qi et al., "Zero Bubble Pipeline Parallelism".
ScheduleFamily ZeroBubbleV(int ranks);
// V-Half of Qi et al., "Pipeline Parallelism with Controllable Memory".
ScheduleFamily VHalf(int ranks);
// DeepSeek's DualPipeV. A forward and a backward pass that DeepSeek overlaps run one after the other here.
ScheduleFamily DualPipeV(int ranks);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_ZERO_BUBBLE_H_
