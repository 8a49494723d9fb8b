#include "sluice/trainer/resume.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "ATen/Parallel.h"
#include "absl/numeric/int128.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/driver/messages.h"
#include "sluice/rpc/agree.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

constexpr char kTrainerFile[] = "trainer.json";
constexpr char kOptimizerFile[] = "optimizer.binpb";

std::string TextAt(const Json& object, const std::string& key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "unset";
}

Json AsObject(const std::vector<std::pair<std::string, std::string>>& pairs) {
  return std::map<std::string, std::string>(pairs.begin(), pairs.end());
}

// For a checkpoint of Sluice 0.1 with the data fingerprint `before`, returns whether the same files now give other
// tokens or labels, as far as that can be told.
bool IsReadDifferently(const JobData& data, const std::string& before) {
  const std::string now = data.fingerprint.value_or(before);
  // The fingerprint covers only some of the examples, unless they are few.
  if (now == before) return data.changed_since_0_1 && data.training.samples > 256;
  const auto sizes = [](const std::string& fingerprint) {
    return fingerprint.substr(0, fingerprint.find(" with hash"));
  };
  return data.changed_since_0_1 || !data.template_date.empty() || (data.has_chats && sizes(now) == sizes(before));
}

// Reads the checkpoint's JobIdentity, and returns bad input if it differs from the job's. A served job may have no
// data, so only the fields that both sides know are compared.
absl::Status ReadIdentity(const JobSpec& job, const Json& saved, Resume& resume) {
  for (const IdentityField& field : kIdentityFields) {
    if (!saved.contains(field.key)) continue;
    const std::string& before = (resume.identity.*field.member).emplace(TextAt(saved, field.key));
    const std::string now = (job.task.identity.*field.member).value_or(before);
    if (field.member == &JobIdentity::data && !saved.contains("data_checksum") &&
        IsReadDifferently(job.task.data, before)) {
      resume.warning = absl::StrCat(
          "this version of Sluice reads the data differently from the one that saved the checkpoint (see "
          "docs/data.md); the job goes on with the new reading",
          now == before ? "" : absl::StrCat(": it was ", before, ", and is now ", now));
      continue;
    }
    if (now == before) continue;
    return BadInput(resume.checkpoint.folder().string(), " belongs to another job: ", field.label, " was ", before,
                    ", and is now ", now, "; choose another output, or remove that folder's checkpoints");
  }
  return absl::OkStatus();
}

std::map<std::string, Resume::Change> Changes(const Json& before, const Json& now) {
  Json all = now;
  if (before.is_object()) all.update(before);
  std::map<std::string, Resume::Change> changes;
  for (const auto& [key, unused] : all.items()) {
    if (key != "output" && TextAt(before, key) != TextAt(now, key))
      changes[key] = {TextAt(before, key), TextAt(now, key)};
  }
  return changes;
}

absl::Status ReadFiles(const JobSpec& job, Resume& resume) {
  SLUICE_ASSIGN_OR_RETURN(Files files, resume.checkpoint.ReadFiles());
  absl::StatusOr<Json> saved = ParseJsonObject(files[kTrainerFile]);
  if (!saved.ok() || !(*saved)["position"].is_number_unsigned() || !(*saved)["samples"].is_number_unsigned())
    return BadInput(resume.checkpoint.folder().string(),
                    ": was saved by another program, so the sluice command cannot resume from it");
  SLUICE_RETURN_IF_ERROR(ReadIdentity(job, (*saved)["identity"], resume));
  resume.position = (*saved)["position"];
  resume.samples = (*saved)["samples"];
  if ((*saved)["threads"].is_number_unsigned() && (*saved)["threads"] > 0) resume.threads = (*saved)["threads"];
  resume.template_date = TextAt(*saved, kTemplateDateKey);
  // Sluice 0.1 did not write default_residual, and kept the residual stream in fp32.
  resume.began_with_fp32_residual = TextAt(*saved, kDefaultResidualKey) != "bf16";
  // A changed sequence length divides the same data into another number of samples, so the position is rescaled.
  if (resume.samples > 0 && job.task.samples > 0 && resume.samples != job.task.samples)
    resume.position = static_cast<int64_t>(absl::int128(resume.position) * job.task.samples / resume.samples);
  resume.changes = Changes((*saved)["settings"], AsObject(ListSettings(job.config)));
  // In a job that counts epochs, the steps follow from the position and are not yet known.
  if (job.data.sampler.limit) resume.changes.erase("train.steps");

  if (job.purpose != JobSpec::Purpose::kServe) {
    if (files.contains(kOptimizerFile))
      resume.changes["optimizer"] = {"a driver's", "the config's, at the same step of its learning-rate schedule"};
    return absl::OkStatus();
  }
  resume.optimizer = OptimizerOptionsOf(job.config);
  v1::InitOptimizerRequest chosen;
  if (files.contains(kOptimizerFile) && chosen.ParseFromString(files[kOptimizerFile]) &&
      std::ranges::none_of(std::views::keys(resume.changes), [](const std::string& key) {
        return key.starts_with("optimizer.") && key != "optimizer.shard";
      })) {
    SLUICE_ASSIGN_OR_RETURN(resume.optimizer, FromMessage(chosen));
  }
  return absl::OkStatus();
}

// Returns the steps of the checkpoints as rank 0 sees them, since a network file system may show the ranks different
// lists.
absl::StatusOr<std::vector<int64_t>> StepsIn(const CheckpointSeries& series, Session& session) {
  const auto list = [&]() -> absl::StatusOr<std::string> {
    if (session.rank() != 0) return "";
    series.Sweep();
    SLUICE_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, series.Steps());
    return absl::StrJoin(steps, ",");
  };
  SLUICE_ASSIGN_OR_RETURN(const std::string text, BroadcastFromRankZero(session, list()));
  std::vector<int64_t> steps;
  for (const std::string_view word : absl::StrSplit(text, ',')) {
    if (int64_t step = 0; absl::SimpleAtoi(word, &step)) steps.push_back(step);
  }
  return steps;
}

}  // namespace

CheckpointSeries SeriesIn(const std::filesystem::path& output) { return CheckpointSeries(output / "checkpoints"); }

Files FilesToSave(const JobSpec& job, const Pipeline& pipeline) {
  Files files = FilesToResume(job, pipeline);
  files.merge(job.task.model_export.Pack());
  return files;
}

Files FilesToResume(const JobSpec& job, const Pipeline& pipeline) {
  const bool serves = job.purpose == JobSpec::Purpose::kServe;
  Json identity;
  for (const IdentityField& field : kIdentityFields) {
    if (const auto& value = job.task.identity.*field.member) identity[field.key] = *value;
  }
  Files files;
  files[kTrainerFile] =
      ToText(Json{{kTemplateDateKey, job.task.data.template_date},
                  {kDefaultResidualKey, job.began_with_fp32_residual ? "fp32" : "bf16"},
                  {kDefaultPaddingKey, job.task.data.began_padded ? "longest" : "none"},
                  {"identity", identity},
                  {"position", serves ? job.data.sampler.first_position : job.data.sampler.Position(pipeline.steps())},
                  {"samples", job.data.sampler.samples},
                  {"threads", at::get_num_threads()},
                  {"settings", AsObject(ListSettings(job.config))}},
             /*indent=*/1) +
      "\n";
  const std::string chosen = ToMessage(pipeline.optimizer()).SerializeAsString();
  if (chosen != ToMessage(OptimizerOptionsOf(job.config)).SerializeAsString()) files[kOptimizerFile] = chosen;
  return files;
}

absl::StatusOr<Resume> Resume::Open(const JobSpec& job, Session& session, int64_t step) {
  Resume resume;
  SLUICE_ASSIGN_OR_RETURN(resume.checkpoint,
                          Checkpoint::OpenVerified(session, SeriesIn(job.config.output()).PathOf(step)));
  if (resume.step() != step)
    return BadInput(resume.checkpoint.folder().string(), ": holds step ", resume.step(),
                    ", which does not match the folder's name; rename the folder");
  resume.saved_step = step;
  SLUICE_RETURN_IF_ERROR(AllReduceStatus(session, ReadFiles(job, resume)));
  return resume;
}

absl::StatusOr<std::optional<Resume>> Resume::Find(const JobSpec& job, Session& session, const Checkpoint* snapshot) {
  if (snapshot == nullptr) return Find(job, session);
  SLUICE_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, StepsIn(SeriesIn(job.config.output()), session));
  Resume resume{.checkpoint = *snapshot};
  if (!steps.empty()) resume.saved_step = steps[0];
  if (resume.saved_step >= resume.step()) {
    SLUICE_ASSIGN_OR_RETURN(std::optional<Resume> saved, Find(job, session));
    if (saved && saved->step() >= resume.step()) return saved;
    resume.saved_step = saved ? saved->saved_step : std::nullopt;
  }
  SLUICE_RETURN_IF_ERROR(AllReduceStatus(session, ReadFiles(job, resume)));
  return resume;
}

absl::StatusOr<std::optional<Resume>> Resume::Find(const JobSpec& job, Session& session) {
  const CheckpointSeries series = SeriesIn(job.config.output());
  session.Work("the search for a checkpoint");
  SLUICE_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, StepsIn(series, session));
  std::vector<std::string> damage;
  for (const int64_t step : steps) {
    absl::StatusOr<Resume> resume = Open(job, session, step);
    if (absl::IsDataLoss(resume.status())) {
      damage.emplace_back(resume.status().message());
      continue;
    }
    SLUICE_RETURN_IF_ERROR(resume.status());
    absl::Status moved;
    for (size_t i = 0; i < damage.size() && session.rank() == 0; ++i) {
      const absl::StatusOr<std::filesystem::path> aside = series.SetAside(steps[i], "damaged");
      moved.Update(aside.status());
      Warn(absl::StrCat("a checkpoint is damaged: ", damage[i], aside.ok() ? "; it is now " + aside->string() : ""));
    }
    SLUICE_RETURN_IF_ERROR(AllReduceStatus(session, moved));
    return *std::move(resume);
  }
  if (damage.empty()) return std::nullopt;
  return BadInput("every checkpoint is damaged: ", absl::StrJoin(damage, "; "), "; to start anew, remove ",
                  series.folder().string());
}

absl::Status Resume::Advance(JobSpec& job) const {
  proto::Config& config = job.config;
  Sampler& sampler = job.data.sampler;
  job.began_with_fp32_residual = began_with_fp32_residual;
  // On the CPU the bits depend on the threads, whose default would change with the number of ranks.
  if (config.failure().has_min_ranks()) job.threads = threads;
  // A job that is served without data passes the checkpoint's description of the data on to its own checkpoints.
  if (job.task.samples == 0 && samples > 0) {
    sampler.samples = samples;
    job.task.identity.data = identity.data;
    job.task.identity.data_checksum = identity.data_checksum;
    job.task.data.template_date = template_date;
  }
  sampler.first_step = step();
  sampler.first_position = position;
  if (job.purpose != JobSpec::Purpose::kTrain) return absl::OkStatus();
  if (sampler.limit) {
    const int64_t left = std::max<int64_t>(0, *sampler.limit - position);
    config.mutable_train()->set_steps(step() + (left + sampler.batch_size - 1) / sampler.batch_size);
  }
  if (step() <= config.train().steps()) return absl::OkStatus();
  return BadInput("train.steps is ", config.train().steps(), ", but ", config.output(), " has a checkpoint of step ",
                  step(), "; raise it, or choose another output");
}

std::string Resume::ListChanges() const {
  std::string lines;
  for (const auto& [key, change] : changes)
    absl::StrAppend(&lines, "  changed ", key, ": ", change.before, " -> ", change.now, "\n");
  return Printable(lines);
}

absl::Status Resume::Restore(Pipeline& pipeline) const {
  if (optimizer) {
    OptimizerOptions options = *optimizer;
    options.shard = pipeline.optimizer().shard;
    SLUICE_RETURN_IF_ERROR(pipeline.SetOptimizer(options));
  }
  return pipeline.Restore(checkpoint, {});
}

}  // namespace sluice
