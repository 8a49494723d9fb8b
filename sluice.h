// Everything that a program needs to use Sluice. docs/library.md is the guide.

#ifndef SLUICE_SLUICE_H_
#define SLUICE_SLUICE_H_

#include "sluice/base/status.h"
#include "sluice/base/version.h"
#include "sluice/cli/commands.h"
#include "sluice/comm/collectives/coalesced.h"
#include "sluice/comm/collectives/profile.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/comm/join.h"
#include "sluice/comm/message_header.h"
#include "sluice/comm/sharding/sharded_tensor.h"
#include "sluice/comm/transports.h"
#include "sluice/driver/driver.h"
#include "sluice/driver/serve.h"
#include "sluice/engine/pipeline.h"
#include "sluice/engine/snapshots.h"
#include "sluice/engine/verify/verify.h"
#include "sluice/engine/weights.h"
#include "sluice/models/generate.h"
#include "sluice/models/objectives.h"
#include "sluice/models/side_inputs.h"
#include "sluice/models/text_codec.h"
#include "sluice/nn/module.h"
#include "sluice/nn/ops.h"
#include "sluice/nn/tensor_parallel.h"
#include "sluice/rpc/mailbox.h"
#include "sluice/runtime/cores.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/pretrained.h"
#include "sluice/trainer/task.h"

#endif  // SLUICE_SLUICE_H_
