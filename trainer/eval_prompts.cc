#include "sluice/trainer/eval_prompts.h"

#include <utility>

#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/generation/request.h"
#include "sluice/rpc/agree.h"

namespace sluice {

absl::StatusOr<EvalPrompts> EvalPrompts::Open(const LoadedConfig& config, const Model& model,
                                              const std::filesystem::path& tokenizer_folder, bool chats,
                                              std::set<int32_t> stops) {
  if (!model.generation)
    return config.Refuse("eval.prompts", "cannot be used, since this model cannot generate on a pipeline");
  const proto::DataConfig& data = config.values.data();
  const proto::EvalConfig& eval = config.values.eval();
  SLUICE_ASSIGN_OR_RETURN(
      ChatTokenizer tokenizer,
      ChatTokenizer::Open(data.tokenizer() == "bytes" ? "" : tokenizer_folder, data.chat_template()));
  SLUICE_ASSIGN_OR_RETURN(PromptCodec codec, PromptCodec::Open(std::move(tokenizer),
                                                               {.stops = std::move(stops), .continues_texts = !chats}));
  EvalPrompts all{
      .codec = std::move(codec),
      .options = {.temperature = eval.temperature(), .seed = static_cast<uint64_t>(config.values.train().seed())}};
  if (eval.has_max_tokens()) all.options.max_tokens = eval.max_tokens();
  all.options.stop_tokens = all.codec.StopTokens(model.generation->vocabulary_size);
  SLUICE_ASSIGN_OR_RETURN(all.texts, all.codec.Read(eval.prompts()));
  for (const TextPrompt& text : all.texts) {
    const GenerationRequest alone{{&all.prompts.emplace_back(text.tokens), 1}, all.options, *model.generation};
    SLUICE_RETURN_IF_ERROR(WithContext(alone.Check(), text.place));
  }
  SLUICE_RETURN_IF_ERROR(
      WithContext(GenerationRequest{all.prompts, all.options, *model.generation}.Check(), eval.prompts()));
  return all;
}

absl::StatusOr<std::vector<TextSample>> EvalPrompts::Complete(Pipeline& pipeline) const {
  // A job that has been asked to stop may have little time left for its checkpoint.
  SLUICE_ASSIGN_OR_RETURN(const std::string stopping,
                          BroadcastFromRankZero(pipeline.session(), pipeline.session().stop_request() ? "yes" : ""));
  if (!stopping.empty()) return std::vector<TextSample>();
  const absl::StatusOr<std::vector<Completion>> completions = pipeline.Generate(prompts, options);
  SLUICE_RETURN_IF_ERROR(pipeline.session().status());
  if (!completions.ok() && pipeline.session().rank() == 0)
    Warn(absl::StrCat("eval.prompts is skipped: ", completions.status().message()));
  std::vector<TextSample> samples;
  for (size_t i = 0; completions.ok() && i < texts.size(); ++i)
    samples.push_back({texts[i].given, codec.Decode((*completions)[i])});
  return samples;
}

}  // namespace sluice
