#include "sluice/python/native/job_methods.h"

#include <filesystem>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "sluice/base/status.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/engine/export.h"
#include "sluice/engine/schedule/formats/draw.h"
#include "sluice/engine/verify/verify.h"
#include "sluice/python/native/generation.h"
#include "sluice/python/native/job.h"
#include "sluice/rpc/agree.h"
#include "sluice/trainer/report/plan_report.h"

namespace sluice::python {
namespace {

constexpr int kPlanWidth = 120;

Batch BatchOf(const std::vector<Value>& inputs) {
  Batch batch;
  for (const Value& input : inputs) batch.push_back({input});
  return batch;
}

Batch OwnShare(const Job& job, const std::vector<Value>& inputs) {
  const Group& replicas = *job.pipeline().groups().data;
  return ShareOf(BatchOf(inputs), replicas.rank(), replicas.size());
}

py::dict DescribePlan(const Job& job) {
  const Plan& plan = job.pipeline().plan();
  const Layout& layout = plan.layout;
  const CompiledSchedule compiled = ValueOrRaise(layout.Compile(layout.planned_microbatches));
  const std::string heading = PlanHeading(layout, compiled.schedule);
  const std::string savings = layout.savings.Describe();
  py::dict described;
  described["schedule"] = layout.name;
  described["split"] = layout.split;
  described["stage_ranks"] = layout.family.stage_ranks;
  described["peak_memory_bytes"] = plan.measured ? py::cast(plan.peak_memory) : py::none();
  described["stages"] = heading + "\n\n" + DescribeStages(layout, compiled.schedule, job.model(), plan.measured) +
                        (savings.empty() ? "" : "To save memory: " + savings + ".\n");
  described["timeline"] =
      DrawTimeline(compiled.schedule, compiled.timeline, kPlanWidth, /*colour=*/false) + kTimelineLegend;
  described["svg"] = DrawSvg(compiled.schedule, compiled.timeline, heading);
  return described;
}

// Returns the files of a checkpoint or a snapshot that has just been loaded.
py::dict Restored(Job& job, const Files& files) {
  job.ForgetReached();
  py::dict converted;
  for (const auto& [name, contents] : files) converted[py::str(name)] = py::bytes(contents);
  return converted;
}

void BindSession(py::class_<Job>& job) {
  job.def(py::init<const std::vector<std::string>&, const Launch&, const std::string&, const std::string&>())
      .def_readwrite("interruptible", &Job::interruptible)
      .def_property_readonly("device", [](const Job& self) { return self.device().str(); })
      .def_property_readonly("replicas", [](const Job& self) { return self.spec().mesh.size(Axis::kData); })
      .def_property_readonly("depth", [](const Job& self) { return self.spec().mesh.size(Axis::kPipeline); })
      .def_property_readonly("microbatches",
                             [](const Job& self) { return self.spec().config.schedule().microbatches(); })
      .def_property_readonly("failed", [](const Job& self) { return !self.session().status().ok(); })
      .def("take_device", &Job::TakeDevice)
      .def("start", &Job::Start)
      .def("work", [](const Job& self, const std::string& what) { self.session().Work(what); })
      .def("fail",
           [](const Job& self, int code, const std::string& message) {
             const py::gil_scoped_release release;
             const absl::Status first = self.session().Fail({static_cast<absl::StatusCode>(code), message});
             return std::pair(static_cast<int>(first.code()), std::string(first.message()));
           })
      .def("all_gather",
           [](const Job& self, const std::string& text) {
             return self.Run([&] { return self.session().AllGather(text); });
           })
      .def("leave",
           [](const Job& self) {
             self.Run([&] { return self.session().Leave(); });
             if (self.snapshots != nullptr) self.snapshots->Discard();
           })
      .def("destroy", &Job::Destroy);
}

void BindTraining(py::class_<Job>& job) {
  job.def("forward_backward",
          [](const Job& self, const std::vector<Value>& inputs, bool more_before_step) {
            self.Run([&] { return self.pipeline().ForwardBackward(OwnShare(self, inputs), {more_before_step}); });
          })
      .def("forward",
           [](const Job& self, const std::vector<Value>& inputs, bool outputs) {
             const Evaluation result =
                 self.Run([&] { return self.pipeline().Forward(OwnShare(self, inputs), {outputs}); });
             return std::tuple(result.losses.total.loss.sum, result.losses.total.loss.weight, result.outputs);
           })
      .def("generate",
           [](const Job& self, const py::object& request) {
             const GenerateCall call(request);
             return ToList(self.Run([&] { return self.pipeline().Generate(call.prompts, call.options); }));
           })
      .def("step",
           [](Job& self) {
             StepResult result = self.Run([&] { return self.pipeline().Step(); });
             self.ForgetReached();
             return result;
           })
      .def("zero_gradients",
           [](Job& self) {
             self.Run([&] { return self.pipeline().ZeroGradients(); });
             self.ForgetReached();
           })
      .def("set_learning_rate",
           [](const Job& self, double lr) { self.Run([&] { return self.pipeline().SetLearningRate(lr); }); })
      .def("reached", [](const Job& self, double rate) { return self.Run([&] { return self.Reached(rate); }); })
      .def("verify",
           [](Job& self, const std::vector<Value>& inputs, double tolerance) {
             const VerifyReport report =
                 self.Run([&] { return Verify(self.pipeline(), self.model(), BatchOf(inputs), tolerance); });
             self.ForgetReached();
             return std::pair(report.ok(), report.ToString());
           })
      .def_property_readonly("steps", [](const Job& self) { return self.pipeline().steps(); })
      .def("plan", DescribePlan);
}

void BindState(py::class_<Job>& job) {
  job.def("local_tensors",
          [](const Job& self) {
            std::map<std::string, at::Tensor> tensors;
            for (const ParameterInfo& info : self.pipeline().parameters().entries()) {
              if (info.FirstLocal() != nullptr) tensors[info.name] = info.FirstLocal()->value;
            }
            return tensors;
          })
      .def("fetch_parameter",
           [](const Job& self, const std::string& name) {
             return self.Run([&] { return self.pipeline().FetchParameter(name); });
           })
      .def("fetch_gradient",
           [](const Job& self, const std::string& name) {
             return self.Run([&] { return self.pipeline().FetchGradient(name); });
           })
      .def("save",
           [](const Job& self, const std::string& folder, const Files& files, bool without_frozen) {
             self.Run([&] { return self.pipeline().Save(folder, {.files = files, .without_frozen = without_frozen}); });
           })
      .def("load",
           [](Job& self, const std::string& folder, bool weights_only) {
             return Restored(self, self.Run([&] { return self.pipeline().Load(folder, {weights_only}); }));
           })
      .def("recover",
           [](Job& self, const std::string& folder, bool without_frozen) {
             SnapshotOptions options{.folder = folder, .without_frozen = without_frozen};
             if (const auto& failure = self.spec().config.failure(); failure.has_snapshot_every())
               options.every = failure.snapshot_every();
             self.snapshots = self.Run([&] { return Snapshots::Open(self.session(), options); });
             const std::optional<Files> files = self.Run([&] { return self.snapshots->Restore(self.pipeline()); });
             self.health.emplace(self.pipeline().steps());
             return files ? py::object(Restored(self, *files)) : py::none();
           })
      .def("snapshot",
           [](const Job& self, const Files& files) {
             const bool taken =
                 self.Run([&] { return self.snapshots->AfterStep(self.pipeline(), [&] { return files; }); });
             if (taken && self.health && self.health->IsShownBy(self.pipeline().steps())) ReportHealthy();
             return taken;
           })
      .def("write_tensors", [](const Job& self, const std::string& file,
                               const std::vector<std::tuple<std::string, std::string, at::Tensor>>& tensors) {
        Export described{file};
        for (const auto& [key, source, like] : tensors)
          described.tensors.push_back({{key, like.scalar_type(), like.sizes().vec()}, {source}});
        self.Run([&] { return described.Write(self.pipeline()); });
      });
}

}  // namespace

void BindJob(py::module_& module) {
  py::class_<StepResult>(module, "StepResult")
      .def_readonly("step", &StepResult::step)
      .def_readonly("loss", &StepResult::loss)
      .def_readonly("grad_norm", &StepResult::grad_norm)
      .def_readonly("lr", &StepResult::lr)
      .def_readonly("skipped", &StepResult::skipped)
      .def_readonly("metrics", &StepResult::metrics);
  py::class_<Job> job(module, "Job");
  BindSession(job);
  BindTraining(job);
  BindState(job);
}

}  // namespace sluice::python
