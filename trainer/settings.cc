#include "sluice/trainer/settings.h"

#include <algorithm>
#include <filesystem>
#include <string>

#include "sluice/base/file.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/transports.h"
#include "sluice/engine/schedule/formats/csv.h"
#include "sluice/engine/schedule/generators.h"
#include "sluice/trainer/output_folder.h"

namespace sluice {
namespace {

constexpr int kMaxRanks = 1 << 20;
constexpr int kDefaultBatchSize = 8;
constexpr int64_t kMaxBatchSize = 1'000'000;
// The default does not depend on the number of ranks, so that one config gives the same weights on any number.
constexpr int kDefaultMicrobatches = 8;

bool IsWithin(const std::filesystem::path& path, const std::filesystem::path& folder) {
  std::error_code error;
  const std::string outer = weakly_canonical(folder, error) / "";
  return !error && (weakly_canonical(path, error) / "").string().starts_with(outer);
}

// Returns the microbatches per data-parallel replica: `wanted`, but no more than there are samples for.
int MicrobatchesFor(int64_t samples, int64_t replicas, int wanted) {
  return static_cast<int>(std::min<int64_t>(wanted, (samples + replicas - 1) / replicas));
}

}  // namespace

absl::Status CheckDependentKeys(const LoadedConfig& config) {
  const proto::LoraConfig& lora = config.values.lora();
  if (!lora.has_rank() && !lora.has_path() && lora.ByteSizeLong() > 0)
    return config.Refuse("lora.rank", "is needed for the other settings of lora");
  const proto::EvalConfig& eval = config.values.eval();
  if (eval.has_path() && eval.has_fraction()) return config.Refuse("eval.fraction", "cannot be used with eval.path");
  if (eval.has_seed() && !eval.has_fraction()) return config.Refuse("eval.seed", "needs eval.fraction");
  if (!eval.has_prompts() && (eval.has_max_tokens() || eval.has_temperature()))
    return config.Refuse(eval.has_max_tokens() ? "eval.max_tokens" : "eval.temperature", "needs eval.prompts");
  const proto::Config& values = config.values;
  if (values.train().objective() != "dpo")
    return values.dpo().has_beta() ? config.Refuse("dpo.beta", "needs train.objective: dpo") : absl::OkStatus();
  for (const auto& [key, set] :
       {std::pair("model.dropout", values.model().dropout() > 0), std::pair("lora.dropout", lora.dropout() > 0),
        std::pair("data.pack", values.data().pack()), std::pair("data.train_on", values.data().has_train_on())}) {
    if (set) return config.Refuse(key, "cannot be used with train.objective: dpo");
  }
  return absl::OkStatus();
}

absl::Status CheckSettings(LoadedConfig& config) {
  proto::Config& values = config.values;
  SLUICE_RETURN_IF_ERROR(CheckDependentKeys(config));
  if (values.optimizer().kind() != "sgd" && values.optimizer().momentum() != 0) {
    return config.Refuse("optimizer.momentum", "is for sgd; adamw takes betas");
  }
  if (values.optimizer().min_lr() > values.optimizer().lr())
    return config.Refuse("optimizer.min_lr", "is above optimizer.lr");
  if (ConfigDuration(values.failure().heartbeat_timeout()) < absl::Milliseconds(100)) {
    return config.Refuse("failure.heartbeat_timeout", "must be at least 100ms");
  }
  if (values.optimizer().betas().empty()) {
    for (const double beta : {OptimizerOptions().beta1, OptimizerOptions().beta2})
      values.mutable_optimizer()->add_betas(beta);
  }
  values.set_output(OutputFolderOf(config));
  std::vector<std::pair<std::string, std::string>> inputs = {
      {"model.path", values.model().path()}, {"lora.path", values.lora().path()}, {"data.path", values.data().path()}};
  for (const proto::MixSource& source : values.data().mix()) inputs.emplace_back("data.mix", source.path());
  for (const auto& [key, path] : inputs) {
    if (path.empty()) continue;
    if (IsWithin(path, std::filesystem::path(values.output()) / "model"))
      return config.Refuse(key, "lies where this run would write its own model; choose another output");
    if (key.starts_with("data.") && IsWithin(values.output(), path))
      return config.Refuse("output",
                           absl::StrCat("lies inside ", key, ", so a later run would train on it; choose another"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Sampler> ResolveSizes(LoadedConfig& config, int64_t samples) {
  proto::TrainConfig& train = *config.values.mutable_train();
  proto::ScheduleConfig& schedule = *config.values.mutable_schedule();
  const int64_t replicas = config.values.parallel().data();
  if (!train.has_batch_size()) {
    const int64_t wanted = std::max<int64_t>(kDefaultBatchSize, replicas * std::max(1, schedule.microbatches()));
    train.set_batch_size(static_cast<int>(std::min({samples > 0 ? samples : wanted, wanted, kMaxBatchSize})));
  }
  schedule.set_microbatches(MicrobatchesFor(
      train.batch_size(), replicas, schedule.has_microbatches() ? schedule.microbatches() : kDefaultMicrobatches));
  Sampler sampler{samples, train.batch_size()};
  if (config.values.data().shuffle()) sampler.shuffle_seed = HashText(train.seed(), "shuffle");
  if (!train.has_steps() && samples > 0) {
    const double epochs = train.has_epochs() ? train.epochs() : 1;
    const int64_t limit =
        sampler.limit.emplace(std::max<int64_t>(1, std::llround(epochs * static_cast<double>(samples))));
    train.set_steps((limit + train.batch_size() - 1) / train.batch_size());
  }
  if (!train.has_steps() && config.values.optimizer().lr_schedule() != "constant")
    return config.Refuse("optimizer.lr_schedule", "is not constant, so train.steps must be set");
  return sampler;
}

absl::StatusOr<std::optional<ScheduleFamily>> ReadScheduleFile(LoadedConfig& config) {
  proto::ScheduleConfig& schedule = *config.values.mutable_schedule();
  if (schedule.has_file() && schedule.kind() == "auto") schedule.set_kind("file");
  if (schedule.kind() != "file") return std::nullopt;
  if (!schedule.has_file()) return config.Refuse("schedule.kind", "is file, which needs schedule.file");
  SLUICE_ASSIGN_OR_RETURN(const std::string text, ReadFile(schedule.file(), size_t{64} << 20));
  const absl::StatusOr<ScheduleFamily> family = ParseCsv(text);
  if (!family.ok()) return WithContext(family.status(), schedule.file());
  const int count = family->max_microbatches.value_or(0);
  if (schedule.has_microbatches() && schedule.microbatches() != count) {
    return config.Refuse("schedule.microbatches", absl::StrCat("is ", schedule.microbatches(), ", but ",
                                                               schedule.file(), " has ", Count(count, "microbatch")));
  }
  schedule.set_microbatches(count);
  return *family;
}

absl::StatusOr<Mesh> ResolveRanks(LoadedConfig& config, std::optional<int> world_size, int devices,
                                  const std::optional<ScheduleFamily>& file) {
  proto::ScheduleConfig& schedule = *config.values.mutable_schedule();
  if (!TakesChunks(schedule.kind()) && schedule.kind() != "auto") {
    schedule.clear_chunks();
  } else if (!schedule.has_chunks()) {
    schedule.set_chunks(kDefaultChunks);
  }
  const absl::StatusOr<ScheduleFamily> on_one_rank = NamedSchedule(schedule.kind(), 1, std::max(1, schedule.chunks()));
  const int chunks = on_one_rank.ok() ? static_cast<int>(on_one_rank->stage_ranks.size()) : 1;

  proto::ParallelConfig& parallel = *config.values.mutable_parallel();
  const int slice = parallel.data() * parallel.tensor();
  const int own_depth = parallel.has_pipeline() ? parallel.pipeline()
                        : file
                            ? std::ranges::max(file->stage_ranks) + 1
                            : std::max(1, parallel.split().empty() ? devices / slice : parallel.split_size() / chunks);
  if (const proto::FailureConfig& failure = config.values.failure(); failure.has_min_ranks()) {
    const int64_t ranks = world_size.value_or(own_depth * slice);
    if (file) return config.Refuse("failure.min_ranks", "cannot be used with schedule.file, which fixes the ranks");
    if (failure.min_ranks() > ranks)
      return config.Refuse("failure.min_ranks", absl::StrCat("is above the job's ", Count(ranks, "rank")));
    // The depth and the split describe the job with all its ranks.
    if (int64_t{own_depth} * slice > ranks) {
      parallel.clear_pipeline();
      parallel.clear_split();
    }
  }
  if (!world_size && int64_t{own_depth} * slice > kMaxRanks)
    return config.Refuse("parallel.data", absl::StrCat("makes more than ", kMaxRanks, " ranks"));
  absl::StatusOr<Mesh> mesh =
      Mesh::Make(world_size ? *world_size : own_depth * slice, parallel.data(), parallel.tensor());
  if (!mesh.ok())
    return config.Refuse(parallel.data() > 1 ? "parallel.data" : "parallel.tensor",
                         absl::StrCat("does not fit: ", mesh.status().message()));
  if (parallel.has_pipeline() && parallel.pipeline() != mesh->size(Axis::kPipeline)) {
    return config.Refuse(
        "parallel.pipeline",
        absl::StrCat("is ", parallel.pipeline(), ", but the world size is ", mesh->world_size(),
                     slice == 1 ? ""
                                : absl::StrCat(", which with data ", parallel.data(), " and tensor ", parallel.tensor(),
                                               " leaves ", mesh->size(Axis::kPipeline))));
  }
  if (!mesh->SpreadExperts(std::max(1, parallel.expert())).ok())
    return config.Refuse(
        "parallel.expert",
        absl::StrCat("is ", parallel.expert(), ", which does not divide parallel.data (", parallel.data(), ")"));
  parallel.set_pipeline(mesh->size(Axis::kPipeline));
  return mesh;
}

std::string ResolvePrecision(const std::string& name, at::DeviceType device) {
  return name != "auto" ? name : device == at::kCUDA && CudaHasBf16() ? "bf16" : "fp32";
}

at::ScalarType PrecisionNamed(const std::string& name) {
  return name == "bf16" ? at::kBFloat16 : name == "fp16" ? at::kHalf : at::kFloat;
}

TlsFiles TlsFilesOf(const proto::Config& config) {
  return {config.network().tls_certificate(), config.network().tls_key(), config.network().tls_authority()};
}

LayoutOptions LayoutOptionsOf(const proto::Config& config) {
  const proto::ScheduleConfig& schedule = config.schedule();
  return {.schedule = schedule.kind(),
          .chunks = std::max(1, schedule.chunks()),
          .max_outstanding = schedule.has_max_outstanding() ? std::optional(schedule.max_outstanding()) : std::nullopt,
          .split = {config.parallel().split().begin(), config.parallel().split().end()},
          .recompute = schedule.has_recompute() ? std::optional(schedule.recompute()) : std::nullopt,
          .memory_limit = ParseBytes(schedule.memory_limit()),
          .offload_activations = schedule.has_offload() ? std::optional(schedule.offload()) : std::nullopt,
          .offload_optimizer =
              config.optimizer().has_offload() ? std::optional(config.optimizer().offload()) : std::nullopt};
}

OptimizerOptions OptimizerOptionsOf(const proto::Config& config) {
  using enum OptimizerOptions::Decay;
  const proto::OptimizerConfig& optimizer = config.optimizer();
  return {.kind = optimizer.kind() == "sgd" ? OptimizerOptions::Kind::kSgd : OptimizerOptions::Kind::kAdamW,
          .lr = optimizer.lr(),
          .beta1 = optimizer.betas(0),
          .beta2 = optimizer.betas(1),
          .eps = optimizer.eps(),
          .weight_decay = optimizer.weight_decay(),
          .momentum = optimizer.momentum(),
          .clip_norm = optimizer.clip_norm(),
          .warmup_steps = optimizer.warmup_steps(),
          .decay = optimizer.lr_schedule() == "linear"   ? kLinear
                   : optimizer.lr_schedule() == "cosine" ? kCosine
                                                         : kConstant,
          .total_steps = config.train().steps(),
          .min_lr = optimizer.min_lr(),
          .shard = optimizer.shard()};
}

}  // namespace sluice
