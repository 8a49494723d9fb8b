// Reads shares from this host's snapshot folder, and over gRPC from those of other hosts.
#ifndef SLUICE_CHECKPOINT_MEMORY_SHARE_READER_H_
#define SLUICE_CHECKPOINT_MEMORY_SHARE_READER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "sluice/checkpoint/memory/share.h"
#include "sluice/rpc/session.h"

namespace sluice {

class ShareReader {
 public:
  using Sink = absl::FunctionRef<absl::Status(std::string_view bytes)>;

  // With `spans_hosts` the call is collective, and this rank serves `folder` to the others. The session must outlive
  // the reader.
  static absl::StatusOr<std::unique_ptr<ShareReader>> Open(Session& session, std::filesystem::path folder,
                                                           bool spans_hosts);
  virtual ~ShareReader() = default;

  // Passes the bytes [start, end) of a share on the host of the rank `holder` to `sink`, a part at a time. Returns
  // kUnavailable if that rank cannot be reached. Thread-safe.
  virtual absl::Status Read(int holder, const ShareName& name, int64_t start, int64_t end, Sink sink) = 0;
  // Ends all reads from other ranks, now and later. The session's failure does the same.
  virtual void Cancel() = 0;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_MEMORY_SHARE_READER_H_
