// Opens the model that `sluice generate` is given: a folder, a hub name, an adapter, a job or a checkpoint.

#ifndef SLUICE_CLI_MODEL_SOURCE_H_
#define SLUICE_CLI_MODEL_SOURCE_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/models/hf/folder.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/text/chat/chat_tokenizer.h"

namespace sluice {

struct ModelSource {
  // If `name` is a job's config or output folder, replaces it by the job's exported model, or by its newest whole
  // checkpoint if that is more recent. Replaces a `tokenizer` of "auto" by the data.tokenizer of a job or a checkpoint.
  static absl::Status Resolve(std::string& name, std::string& tokenizer);
  // Opens a name that Resolve() has seen. With `bytes`, each byte is a token. With `nf4`, an adapter's
  // base model is quantized.
  static absl::StatusOr<ModelSource> Open(const std::string& name, const HfFolder::Options& options, bool bytes,
                                          bool nf4);

  HfFolder folder;
  std::optional<Lora> lora;
  ParameterLoader load;
  ChatTokenizer tokenizer;
};

}  // namespace sluice

#endif  // SLUICE_CLI_MODEL_SOURCE_H_
