// The path that this header had in release 0.1.
#include "sluice/nn/ops.h"
