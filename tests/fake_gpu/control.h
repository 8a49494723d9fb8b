// A test double of a GPU and of NCCL. Linking it gives LibTorch a device type "fake", and replaces the NCCL and CUDA
// calls that Sluice makes. docs/gpus.md says what it checks. This header is what tests may set and see.
#ifndef SLUICE_TESTS_FAKE_GPU_CONTROL_H_
#define SLUICE_TESTS_FAKE_GPU_CONTROL_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace sluice::fake_gpu {

class Stream;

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

  // What every device says that it is. Set these before a device's first use.
  std::string name = "Fake GPU";
  int generation = 9;
  int nccl_version = 22809;
  // What cuBLAS takes from the allocator at its first call, and keeps.
  int64_t workspace_bytes = 0;

  // The emulator runs blocks, warps and lanes from the last to the first.
  bool reverse_threads = false;
  // The places in the source of the barriers that kernels have reached, and one that they are to leave out.
  std::set<std::string, std::less<>> barriers;
  std::string skipped_barrier;
  // The name of a kernel whose last block is not run.
  std::string broken_kernel;

  // Calls that would block the host on a real GPU until it had caught up, and polls that find new work done.
  std::atomic<int> host_synchronisations = 0;
  // First transfers to or from a peer.
  std::atomic<int> handshakes = 0;
  std::atomic<int> native_collectives = 0;
  std::atomic<int> aborts = 0;
  std::atomic<int> finalised = 0;
};

Controls& controls();

// Something that the host puts on a stream: a kernel, a copy or an NCCL call.
struct Launched {
  std::string name;
  // Of a matmul.
  int64_t multiply_adds = 0;
  // Its stream, and for each stream how much of its work is certain to be over before this ends.
  const Stream* stream = nullptr;
  std::map<const Stream*, uint64_t> clock;
};

void NoteLaunch(Launched launched);
// Those since the last call. None are kept before the first.
std::vector<Launched> TakeLaunches();

// Something that a real GPU or NCCL could punish. It fails the running test, unless violations are expected.
void Violation(const std::string& what);
void ExpectViolations();
// Those that were expected.
std::vector<std::string> Violations();

// From 0 to `limit`, seeded by the rank.
int Random(int limit);

}  // namespace sluice::fake_gpu

#endif  // SLUICE_TESTS_FAKE_GPU_CONTROL_H_
