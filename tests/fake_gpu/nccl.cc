// The double of NCCL's calls. It takes every liberty that NCCL's contract allows. A group returns ncclInProgress, and
// reaches its stream only some polls later. The groups of all communicators run one at a time, in the order issued. A
// transfer that fails never ends, until the abort, and a lost peer is not always reported.
#include "nccl.h"

#include <unistd.h>

#include <algorithm>
#include <optional>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "sluice/tests/fake_gpu/control.h"
#include "sluice/tests/fake_gpu/memory.h"
#include "sluice/tests/fake_gpu/network/collectives.h"
#include "sluice/tests/fake_gpu/network/wire.h"
#include "sluice/tests/fake_gpu/stream.h"

namespace sluice::fake_gpu {
namespace {

struct Group {
  ncclComm_t communicator = nullptr;
  Stream* stream = nullptr;
  std::vector<Transfer> transfers;
  std::optional<CollectiveCall> collective;
};

}  // namespace
}  // namespace sluice::fake_gpu

// Never freed, so that a call after the abort can be noticed.
struct ncclComm {
  int rank;
  int ranks;
  int device;
  std::shared_ptr<sluice::fake_gpu::Wire> wire;
  // Only the host's calls use these.
  int polls_left = 0;
  sluice::fake_gpu::Group unlaunched;
  std::optional<std::thread::id> issuer;
  bool finalised = false;

  std::atomic<ncclResult_t> error = ncclSuccess;
  std::atomic<int> threads_inside = 0;
};

namespace sluice::fake_gpu {
namespace {

thread_local int group_depth = 0;
thread_local Group open_group;
// Of any communicator.
thread_local std::shared_ptr<absl::Notification> last_group;

ncclResult_t Misuse(const std::string& what) {
  Violation(what);
  return ncclInvalidUsage;
}

template <typename Body>
ncclResult_t Inside(ncclComm_t communicator, const Body& body) {
  if (++communicator->threads_inside > 1) Violation("two threads are inside one NCCL communicator");
  const ncclResult_t result =
      communicator->wire == nullptr ? Misuse("an NCCL communicator is used after its abort") : body();
  --communicator->threads_inside;
  return result;
}

ncclResult_t End(ncclComm_t communicator) {
  if (Stream::CurrentDevice() != communicator->device)
    Violation("an NCCL communicator is ended on another device, which makes a stray context there");
  return Inside(communicator, [&] {
    std::exchange(communicator->wire, nullptr)->Abort();
    return ncclSuccess;
  });
}

// On the stream's thread. The transfers of a group progress together, except those of one peer and direction.
void RunGroup(const Group& group, Wire& wire, Fault fault) {
  const auto hang = [&](ncclResult_t report) {
    if (report != ncclSuccess && !wire.aborted()) group.communicator->error = report;
    while (!wire.aborted()) absl::SleepFor(absl::Milliseconds(1));
  };
  if (fault == Fault::kAsyncError || fault == Fault::kTransferHangs)
    return hang(fault == Fault::kAsyncError ? ncclInternalError : ncclSuccess);
  // A lost peer is reported only half of the time.
  const auto fail = [&](ncclResult_t result) {
    hang(result == ncclRemoteError && Random(1) == 0 ? ncclSuccess : result);
  };
  if (group.collective) {
    const ncclResult_t result =
        RunCollective(*group.collective, wire, group.communicator->rank, group.communicator->ranks);
    if (result != ncclSuccess) fail(result);
  }
  std::map<std::pair<int, bool>, std::vector<Transfer>> lanes;
  for (const Transfer& transfer : group.transfers) lanes[{transfer.peer, transfer.sends}].push_back(transfer);
  std::vector<std::jthread> threads;
  for (auto& [key, lane] : lanes) {
    if (key.second && fault == Fault::kSendsSwapped) std::ranges::reverse(lane);
    threads.emplace_back([&] {
      for (const Transfer& transfer : lane) {
        absl::SleepFor(absl::Microseconds(Random(300)));
        const ncclResult_t result = wire.Run(transfer);
        if (result != ncclSuccess) return fail(result);
      }
    });
  }
}

void Launch(ncclComm& communicator) {
  const Group group = std::exchange(communicator.unlaunched, {});
  if (group.stream == nullptr) return;
  const Clock clock = group.stream->Launch({group.collective              ? group.collective->Name()
                                            : group.transfers.at(0).sends ? "ncclSend"
                                                                          : "ncclRecv"});
  std::vector<std::shared_ptr<void>> memory;
  memory.reserve(group.transfers.size());
  for (const Transfer& transfer : group.transfers) {
    memory.push_back(Touch({transfer.buffer, transfer.bytes(), !transfer.sends},
                           transfer.sends ? "ncclSend" : "ncclRecv", *group.stream, clock));
  }
  if (const std::optional<CollectiveCall>& call = group.collective) {
    memory.push_back(
        Touch({call->input, call->input_bytes(communicator.ranks), false}, call->Name(), *group.stream, clock));
    memory.push_back(
        Touch({call->output, call->output_bytes(communicator.ranks), true}, call->Name(), *group.stream, clock));
  }
  const auto done = std::make_shared<absl::Notification>();
  group.stream->Enqueue([group, memory, done, wire = communicator.wire, fault = controls().fault.load(),
                         previous = std::exchange(last_group, done)] {
    if (previous != nullptr) previous->WaitForNotification();
    RunGroup(group, *wire, fault);
    done->Notify();
  });
}

// `add` puts one call in the open group.
template <typename Add>
ncclResult_t InGroup(ncclComm_t communicator, cudaStream_t handle, const Add& add) {
  ncclGroupStart();
  const ncclResult_t result = Inside(communicator, [&] {
    auto* stream = reinterpret_cast<Stream*>(handle);
    const std::thread::id thread = std::this_thread::get_id();
    if (communicator->polls_left > 0) return Misuse("an NCCL call follows one that is still in progress");
    if (std::exchange(communicator->issuer, thread).value_or(thread) != thread)
      return Misuse("two threads issue on one NCCL communicator");
    if (stream->device() != communicator->device) return Misuse("an NCCL transfer is on another device's stream");
    if (open_group.stream != nullptr && (open_group.communicator != communicator || open_group.stream != stream)) {
      return Misuse("the double does not implement a group over several communicators or streams");
    }
    open_group.communicator = communicator;
    open_group.stream = stream;
    return add();
  });
  const ncclResult_t ended = ncclGroupEnd();
  return result == ncclSuccess ? ended : result;
}

ncclResult_t Add(ncclComm_t communicator, const Transfer& transfer, cudaStream_t stream) {
  return InGroup(communicator, stream, [&] {
    if (transfer.peer < 0 || transfer.peer >= communicator->ranks) return Misuse("an NCCL transfer has no such peer");
    if (transfer.sends && controls().fault == Fault::kSendFails) return ncclUnhandledCudaError;
    open_group.transfers.push_back(transfer);
    return ncclSuccess;
  });
}

ncclResult_t AddCollective(ncclComm_t communicator, const CollectiveCall& call, cudaStream_t stream) {
  return InGroup(communicator, stream, [&] {
    if (std::exchange(open_group.collective, call))
      return Misuse("the double does not implement a group of several collectives");
    ++controls().native_collectives;
    return ncclSuccess;
  });
}

}  // namespace
}  // namespace sluice::fake_gpu

namespace fake = sluice::fake_gpu;

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "fake error";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  absl::StrCat("sluice-fake-nccl-", getpid(), "-", absl::GetCurrentTimeNanos())
      .copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0) return fake::Misuse("a blocking NCCL communicator cannot be aborted safely");
  if (std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT") == nullptr)
    return fake::Misuse("nothing orders the launches of several communicators");
  *communicator = new ncclComm{rank, ranks, fake::Stream::CurrentDevice(),
                               std::make_shared<fake::Wire>(id.internal, rank, ranks), 1 + fake::Random(3)};
  if (fake::controls().fault == fake::Fault::kInitFails) (*communicator)->error = ncclInternalError;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  return fake::Inside(communicator, [&] {
    // Success is what a caller that did not poll would assume.
    if (fake::controls().fault == fake::Fault::kInProgressIgnored && communicator->polls_left > 0) {
      *state = ncclSuccess;
      return ncclSuccess;
    }
    if (communicator->polls_left == 1) fake::Launch(*communicator);
    communicator->polls_left = std::max(0, communicator->polls_left - 1);
    *state = communicator->polls_left > 0 ? ncclInProgress : communicator->error.load();
    return ncclSuccess;
  });
}

ncclResult_t ncclGetVersion(int* version) {
  *version = fake::controls().nccl_version;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  ++fake::controls().aborts;
  while (fake::controls().fault == fake::Fault::kAbortHangs) absl::SleepFor(absl::Milliseconds(10));
  return fake::End(communicator);
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  return fake::Inside(communicator, [&] {
    ++fake::controls().finalised;
    communicator->finalised = true;
    communicator->polls_left = 1 + fake::Random(2);
    return ncclInProgress;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  if (!communicator->finalised || communicator->polls_left > 0)
    return fake::Misuse("an NCCL communicator is destroyed before it is finalised");
  return fake::End(communicator);
}

ncclResult_t ncclGroupStart() {
  ++fake::group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (fake::group_depth == 0) return fake::Misuse("ncclGroupEnd has no ncclGroupStart");
  if (--fake::group_depth > 0 || fake::open_group.stream == nullptr) return ncclSuccess;
  fake::Group group = std::exchange(fake::open_group, {});
  ncclComm_t communicator = group.communicator;
  return fake::Inside(communicator, [&] {
    communicator->unlaunched = std::move(group);
    communicator->polls_left = 1 + fake::Random(2);
    return ncclInProgress;
  });
}

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return fake::Add(communicator, {true, const_cast<void*>(buffer), count, type, peer}, stream);
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return fake::Add(communicator, {false, buffer, count, type, peer}, stream);
}

using Kind = fake::CollectiveCall::Kind;

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  return fake::AddCollective(communicator, {Kind::kBroadcast, input, output, count, type, ncclSum, root}, stream);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t communicator, cudaStream_t stream) {
  return fake::AddCollective(communicator, {Kind::kAllReduce, input, output, count, type, reduction}, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  return fake::AddCollective(communicator, {Kind::kAllGather, input, output, count, type}, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
  return fake::AddCollective(communicator, {Kind::kReduceScatter, input, output, count, type, reduction}, stream);
}
