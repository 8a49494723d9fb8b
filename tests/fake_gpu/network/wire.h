// Carries the double's transfers between processes, over Unix sockets.
#ifndef SLUICE_TESTS_FAKE_GPU_NETWORK_WIRE_H_
#define SLUICE_TESTS_FAKE_GPU_NETWORK_WIRE_H_

#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "nccl.h"

namespace sluice::fake_gpu {

struct Transfer {
  bool sends;
  void* buffer;
  size_t count;
  ncclDataType_t type;
  int peer;

  size_t bytes() const;
};

// Nothing is buffered: a send starts once its receive has, and ends once that has all the data.
class Wire {
 public:
  // Ranks with the same `name` find each other.
  Wire(std::string name, int rank, int ranks);
  ~Wire();

  // Blocks until the transfer is over, or Abort(). Transfers may run at once if they differ in peer or direction. A
  // count or type that differs from the peer's is a violation.
  ncclResult_t Run(const Transfer& transfer);
  void Abort() { aborted_ = true; }
  bool aborted() const { return aborted_; }

 private:
  int Socket(const Transfer& transfer);
  bool AwaitReady(int fd, bool to_write) const;
  bool Move(int fd, bool sends, void* data, size_t bytes) const;

  const std::string name_;
  const int rank_;
  std::atomic<bool> aborted_ = false;
  // By sender.
  std::map<int, int> listeners_;
  std::mutex mutex_;
  // By peer, and whether this rank sends.
  std::map<std::pair<int, bool>, int> sockets_;
};

}  // namespace sluice::fake_gpu

#endif  // SLUICE_TESTS_FAKE_GPU_NETWORK_WIRE_H_
