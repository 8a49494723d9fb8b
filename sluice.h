// Everything that a program needs to use Sluice. docs/library.md is the guide.

#ifndef SLUICE_SLUICE_H_
#define SLUICE_SLUICE_H_

#include "sluice/base/status.h"
#include "sluice/base/version.h"
#include "sluice/cli/commands.h"
#include "sluice/comm/coalesced.h"
#include "sluice/comm/cores.h"
#include "sluice/comm/device.h"
#include "sluice/comm/exceptions.h"
#include "sluice/comm/join.h"
#include "sluice/comm/message_header.h"
#include "sluice/comm/profile.h"
#include "sluice/comm/sharded_tensor.h"
#include "sluice/comm/transports.h"
#include "sluice/comm/value_collectives.h"
#include "sluice/driver/driver.h"
#include "sluice/driver/serve.h"
#include "sluice/engine/pipeline.h"
#include "sluice/engine/verify.h"
#include "sluice/engine/weights.h"
#include "sluice/nn/fused.h"
#include "sluice/nn/head.h"
#include "sluice/nn/module.h"
#include "sluice/nn/ops.h"
#include "sluice/nn/tensor_parallel.h"
#include "sluice/rpc/mailbox.h"
#include "sluice/trainer/task.h"

#endif  // SLUICE_SLUICE_H_
