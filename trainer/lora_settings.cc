#include "sluice/trainer/lora_settings.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"

namespace sluice {
namespace {

using Names = google::protobuf::RepeatedPtrField<std::string>;

std::set<std::string> AdapterParameters(const HfFolder& folder, const Lora& lora) {
  std::set<std::string> names;
  for (const Parameter& parameter : folder.model().Parameters(lora)) {
    if (parameter.spec.trainable) names.insert(parameter.spec.name);
  }
  return names;
}

std::vector<std::string> LastParts(const std::vector<std::string>& modules) {
  std::set<std::string> ends;
  for (const std::string& module : modules) ends.insert(module.substr(module.rfind('.') + 1));
  return {ends.begin(), ends.end()};
}

absl::Status CheckNames(const LoadedConfig& config, const char* key, const Names& names,
                        const std::vector<std::string>& modules, const char* kind) {
  for (const std::string& name : names) {
    if (std::ranges::none_of(modules, std::bind_front(Lora::Matches, name)))
      return config.Refuse(key, absl::StrCat("has ", name, ", which is not ", kind, " of this model; ",
                                             Suggest(name, LastParts(modules))));
  }
  return absl::OkStatus();
}

// Fills in what the config leaves open from an existing adapter, and refuses what contradicts it.
absl::Status Follow(LoadedConfig& config, const HfFolder& folder, const Lora& start) {
  proto::LoraConfig& given = *config.values.mutable_lora();
  const auto refuse = [&](const char* key, const auto& value) {
    return config.Refuse(
        key, absl::StrCat("differs from that of the adapter in lora.path, which is ", value, "; leave it out"));
  };
  if (given.has_rank() && given.rank() != start.rank) return refuse("lora.rank", start.rank);
  if (given.has_alpha() && given.alpha() != start.alpha) return refuse("lora.alpha", start.alpha);
  given.set_rank(static_cast<int>(start.rank));
  given.set_alpha(start.alpha);
  if (!given.has_dropout()) given.set_dropout(config.values.train().objective() == "dpo" ? 0 : start.dropout);
  if (given.targets().empty()) given.mutable_targets()->Assign(start.targets.begin(), start.targets.end());
  if (given.modules_to_save().empty()) given.mutable_modules_to_save()->Assign(start.saved.begin(), start.saved.end());
  const std::set<std::string> wanted = AdapterParameters(folder, start);
  Lora asked = start;
  asked.targets.assign(given.targets().begin(), given.targets().end());
  if (AdapterParameters(folder, asked) != wanted)
    return refuse("lora.targets", absl::StrJoin(start.targets, ", ").substr(0, 200));
  asked.saved.assign(given.modules_to_save().begin(), given.modules_to_save().end());
  if (AdapterParameters(folder, asked) != wanted)
    return refuse("lora.modules_to_save", "[" + absl::StrJoin(start.saved, ", ") + "]");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<Lora>> ResolveLora(LoadedConfig& config, const HfFolder& folder,
                                                const std::optional<Adapter>& start) {
  if (start) SLUICE_RETURN_IF_ERROR(Follow(config, folder, start->lora()));
  proto::ModelConfig& model = *config.values.mutable_model();
  if (folder.quantized() && !model.has_quantize()) model.set_quantize("nf4");
  if (!config.values.lora().has_rank()) {
    if (model.quantize() != "nf4") return std::nullopt;
    return config.Refuse("lora.rank", absl::StrCat("is needed, since weights in NF4 are frozen",
                                                   folder.quantized() ? "; to expand this model's weights and train "
                                                                        "them all, set model.quantize to none"
                                                                      : ""));
  }
  if (model.init() == "random" && config.values.lora().export_() == "merged")
    return config.Refuse("lora.export", "needs pretrained weights to merge into, but model.init is random");
  proto::LoraConfig& given = *config.values.mutable_lora();
  std::vector<std::string> modules;
  for (const std::string& name : AdapterParameters(folder, Lora())) modules.emplace_back(Lora::ModuleOf(name));
  if (const std::vector<std::string> ends = LastParts(modules); given.targets().empty())
    given.mutable_targets()->Assign(ends.begin(), ends.end());
  const std::vector<std::string> tables = {std::string(absl::StripSuffix(folder.embedding_name(), ".weight")),
                                           Lora::kHead};
  modules.insert(modules.end(), tables.begin(), tables.end());
  SLUICE_RETURN_IF_ERROR(CheckNames(
      config, "lora.targets", given.targets(), modules,
      folder.model().shape.experts > 0 ? "a linear layer outside the routed experts and their router, or the embedding,"
                                       : "a linear layer or the embedding"));
  SLUICE_RETURN_IF_ERROR(
      CheckNames(config, "lora.modules_to_save", given.modules_to_save(), tables, "the embedding or the head"));
  if (!given.has_alpha()) given.set_alpha(2.0 * given.rank());
  // PEFT does not accept OWNER/NAME@REVISION as a base model, so the downloaded folder is recorded for such a name.
  const std::string& path = config.values.model().path();
  Lora lora{given.rank(),
            given.alpha(),
            given.dropout(),
            {given.targets().begin(), given.targets().end()},
            absl::StrContains(path, '@') ? folder.path().string() : path,
            folder.model().transposed,
            {given.modules_to_save().begin(), given.modules_to_save().end()},
            model.quantize() == "nf4",
            folder.wide_modules()};
  for (const Parameter& parameter : folder.model().Parameters(Lora())) {
    const ParameterSpec& spec = parameter.spec;
    if (lora.quantized && (spec.name.ends_with(Lora::kA) || spec.expert) && spec.shape[1] % kNf4Block != 0)
      return config.Refuse("model.quantize", absl::StrCat("needs sizes that are multiples of ", kNf4Block, ", but ",
                                                          spec.expert ? absl::StripSuffix(spec.name, ".weight")
                                                                      : Lora::ModuleOf(spec.name),
                                                          " has ", spec.shape[1], " inputs"));
  }
  for (const std::string& table : tables) {
    if (Lora::MatchesAny(lora.targets, table) && Lora::MatchesAny(lora.saved, table))
      return config.Refuse("lora.modules_to_save",
                           absl::StrCat("has ", table, ", which lora.targets has too; choose one"));
  }
  return lora;
}

}  // namespace sluice
