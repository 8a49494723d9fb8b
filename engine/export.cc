#include "sluice/engine/export.h"

#include <algorithm>

#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/rpc/agree.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {

absl::Status Export::Write(const Fetch& fetch) const {
  std::vector<TensorInfo> infos(tensors.size());
  std::ranges::transform(tensors, infos.begin(), &Tensor::info);
  const auto produce = [&, next = tensors.begin()](const TensorInfo&) mutable -> absl::StatusOr<at::Tensor> {
    const Tensor& tensor = *next++;
    std::vector<at::Tensor> sources;
    for (const std::string& name : tensor.sources) {
      SLUICE_ASSIGN_OR_RETURN(sources.emplace_back(), fetch(name));
    }
    return tensor.make ? tensor.make(sources) : sources[0];
  };
  return CreateAtomically(destination, [&](const std::filesystem::path& partial) {
    if (!file_name.empty()) SLUICE_RETURN_IF_ERROR(WriteFolder(partial, files));
    return CatchExceptions(
        [&] { return WriteSafetensors(file_name.empty() ? partial : partial / file_name, infos, produce); });
  });
}

absl::Status Export::Write(Pipeline& pipeline) const {
  Session& session = pipeline.session();
  int64_t fetched = 0;
  absl::Status written;
  if (session.rank() == 0) {
    written = Write([&](const std::string& name) {
      ++fetched;
      absl::StatusOr<at::Tensor> whole = pipeline.FetchParameter(name);
      session.Work("the export of " + name);
      return whole;
    });
  }
  // Joins in the fetches that this rank has not yet made. Rank 0 has some left after a failure to write, and must still
  // receive what the other ranks send.
  for (const Tensor& tensor : tensors) {
    for (const std::string& name : tensor.sources) {
      if (--fetched < 0) SLUICE_RETURN_IF_ERROR(pipeline.FetchParameter(name).status());
    }
  }
  return AllReduceStatus(session, written);
}

}  // namespace sluice
