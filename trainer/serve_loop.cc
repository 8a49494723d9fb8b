#include "sluice/trainer/serve_loop.h"

#include <functional>
#include <utility>

#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/driver/serve.h"
#include "sluice/models/language_model.h"
#include "sluice/rpc/agree.h"
#include "sluice/trainer/resume.h"

namespace sluice {
namespace {

absl::Status LoadForDriver(const Trainer& trainer, std::optional<int64_t> step) {
  const JobSpec& job = trainer.job;
  Session& session = trainer.pipeline.session();
  SLUICE_RETURN_IF_ERROR(trainer.checkpointer.Settle());
  SLUICE_ASSIGN_OR_RETURN(
      const std::optional<Resume> resume,
      step ? absl::StatusOr<std::optional<Resume>>(Resume::Open(job, session, *step)) : Resume::Find(job, session));
  if (!resume) return absl::NotFoundError("the job has no checkpoint");
  SLUICE_RETURN_IF_ERROR(resume->Restore(trainer.pipeline));
  SLUICE_RETURN_IF_ERROR(trainer.checkpointer.NoteLoad());
  absl::Status status;
  for (const auto& reporter : trainer.reporters) status.Update(reporter->StartAfter(trainer.pipeline.steps()));
  return AllReduceStatus(session, status);
}

// Appends the size of each sample in a driver's microbatch.
void AddSizes(const JobTask& task, const Microbatch& data, std::vector<SequenceSize>& sizes) {
  const std::vector<at::Tensor> inputs = TensorsOf(data.input);
  const std::vector<at::Tensor> targets = TensorsOf(data.target);
  if (inputs.empty() || inputs[0].dim() == 0) return;
  const bool scored = task.takes_tokens() && !targets.empty() && targets[0].sizes() == inputs[0].sizes();
  for (int64_t row = 0; row < inputs[0].size(0); ++row) {
    sizes.push_back({task.takes_tokens() ? inputs[0][row].numel() : 1,
                     scored ? targets[0][row].ne(kIgnoredTarget).sum().item<int64_t>() : 0});
  }
}

}  // namespace

StopReason Serve(const Trainer& trainer) {
  Pipeline& pipeline = trainer.pipeline;
  Checkpointer& checkpointer = trainer.checkpointer;
  std::vector<SequenceSize> sizes;
  const auto count = [&](const Batch& batch) {
    for (const Microbatch& data : batch) AddSizes(trainer.job.task, data, sizes);
  };
  const auto record = [&](const StepResult& result, absl::Duration spent) -> absl::Status {
    SLUICE_ASSIGN_OR_RETURN(const StepMetrics metrics,
                            trainer.Report(result, std::exchange(sizes, {}), MonotonicNow() - spent));
    return checkpointer.BetweenSteps(&metrics).status();
  };
  const auto finish = [&] {
    if (checkpointer.keeps_checkpoints()) SLUICE_RETURN_IF_ERROR(pipeline.ZeroGradients());
    return trainer.Finish(/*touched=*/true);
  };
  std::optional<std::string> stop;
  SLUICE_RETURN_IF_ERROR(ServeDriver(pipeline, {.check = trainer.job.task.check,
                                                .on_batch = count,
                                                .on_step = record,
                                                .on_finish = finish,
                                                .on_save = [&] { return checkpointer.SaveNow(/*touched=*/true); },
                                                .on_load = std::bind_front(LoadForDriver, std::cref(trainer)),
                                                .reason_to_stop = [&] { return checkpointer.ReasonToStop(); },
                                                .on_stop = [&](const std::string& reason) { stop = reason; }}));
  if (stop) SLUICE_RETURN_IF_ERROR(pipeline.ZeroGradients());
  return stop;
}

}  // namespace sluice
