// A test double of a GPU and of NCCL. Linking it gives LibTorch a device type "fake", and replaces the NCCL and CUDA
// calls that comm/nccl makes. docs/gpus.md says what it checks. This header is what tests may set and see.
#ifndef SLUICE_TESTS_FAKE_GPU_CONTROL_H_
#define SLUICE_TESTS_FAKE_GPU_CONTROL_H_

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace sluice::fake_gpu {

enum class Fault : uint8_t {
  kNone,
  // Mistakes, as if the code under test had made them.
  kComputeSkipsWaits,
  kSideStreamsSkipWaits,
  kRecordStreamSkipped,
  kInProgressIgnored,
  kSendsSwapped,
  // Failures of NCCL.
  kInitFails,
  kSendFails,
  kAsyncError,
  kTransferHangs,
  kAbortHangs,
};

struct Controls {
  std::atomic<Fault> fault = Fault::kNone;
  std::atomic<int> device_count = 8;
  // The identity of device 0. Ranks that each see only their own GPU have different ones.
  std::atomic<int> first_uuid = 0;
  std::atomic<int64_t> memory_limit = INT64_MAX;

  // Calls that would block the host on a real GPU until it had caught up.
  std::atomic<int> host_synchronisations = 0;
  // First transfers to or from a peer.
  std::atomic<int> handshakes = 0;
  std::atomic<int> native_collectives = 0;
  std::atomic<int> aborts = 0;
};

Controls& controls();

// Something that a real GPU or NCCL could punish. It fails the running test, unless violations are expected.
void Violation(const std::string& what);
void ExpectViolations();
// Those that were expected.
std::vector<std::string> Violations();

// From 0 to `limit`, seeded by the rank.
int Random(int limit);

}  // namespace sluice::fake_gpu

#endif  // SLUICE_TESTS_FAKE_GPU_CONTROL_H_
