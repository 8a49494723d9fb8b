// The folder generations/ in a job's output folder, through which workers agree who leads each generation.
//
// N.claim is the claim of generation N. Only one worker can create it, and it is never removed. The leader rewrites
// N.lease while it lives, rank 0 publishes its address in N.address, and N.end says how the job ended.
#ifndef SLUICE_RPC_REGROUP_GENERATION_FOLDER_H_
#define SLUICE_RPC_REGROUP_GENERATION_FOLDER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/generation.h"
#include "sluice/rpc/session_options.h"

namespace sluice {

class GenerationFolder {
 public:
  struct Claim {
    Generation generation;
    // The address of the leader's lobby, and the token for it and for the generation's session.
    std::string lobby;
    std::string token;
  };

  // The lease of a generation that its leader has given up.
  static constexpr char kAbandoned[] = "abandoned";

  explicit GenerationFolder(const std::filesystem::path& output) : folder_(output / "generations") {}

  // Returns the highest number that has been claimed, or 0.
  int64_t Newest() const;
  // Returns false if another worker has claimed that generation.
  absl::StatusOr<bool> TryToClaim(const Claim& claim) const;
  // Returns nullopt while the claim is incomplete.
  std::optional<Claim> ReadClaim(int64_t number) const;

  void WriteLease(int64_t number, const std::string& text) const;
  std::string ReadLease(int64_t number) const;

  void WriteEnd(int64_t number, const absl::Status& outcome) const;
  std::optional<absl::Status> ReadEnd(int64_t number) const;

  std::shared_ptr<NoticeBoard> BoardOf(int64_t number) const;

 private:
  std::filesystem::path PathOf(int64_t number, const char* suffix) const;

  std::filesystem::path folder_;
};

}  // namespace sluice

#endif  // SLUICE_RPC_REGROUP_GENERATION_FOLDER_H_
