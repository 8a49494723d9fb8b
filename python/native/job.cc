#include "sluice/python/native/job.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <utility>

#include "ATen/Parallel.h"
#include "absl/strings/match.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/coalesced.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/comm/join.h"
#include "sluice/optimizer/external_optimizer.h"
#include "sluice/optimizer/tied_weights.h"
#include "sluice/python/native/model.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/tensor_arena.h"
#include "sluice/trainer/engine_options.h"
#include "sluice/trainer/planning/devices.h"
#include "sluice/trainer/settings.h"

namespace sluice::python {
namespace {

constexpr int64_t kBroadcastBytes = 16 << 20;

class PythonOptimizer final : public ExternalOptimizer {
 public:
  explicit PythonOptimizer(py::object object) : object_(std::move(object)) {}

  void Start(const std::vector<std::string>& names, const std::vector<at::Tensor>& weights) override {
    object_.Call("start", names, weights);
  }
  void Step() override { object_.Call("step"); }
  std::string Signature(const std::string& name) const override { return object_.Call<std::string>("signature", name); }
  std::vector<State> Save() const override { return object_.Call<std::vector<State>>("save"); }
  void Restore(const std::vector<State>& states) override { object_.Call("restore", states); }

 private:
  const Object object_;
};

bool AppliesToScripts(const std::string& key) {
  const std::set<std::string> wanted = {"train.seed",    "train.precision",     "train.device",
                                        "train.threads", "train.deterministic", "train.steps"};
  const std::set<std::string> unwanted = {"parallel.tensor", "parallel.expert", "train.router_loss",
                                          "schedule.microbatch_tokens", "network.profile"};
  const std::set<std::string> sections = {"parallel", "schedule", "optimizer", "failure", "network"};
  return wanted.contains(key) || (sections.contains(key.substr(0, key.find('.'))) && !unwanted.contains(key));
}

int64_t VersionOf(const ParameterInfo& info) {
  int64_t sum = 0;
  for (const ParameterInfo::Use& use : info.uses) {
    if (use.local != nullptr && info.trainable) sum += use.local->gradient._version();
  }
  return sum;
}

}  // namespace

absl::StatusOr<JobSpec> ResolveScriptSettings(const std::vector<std::string>& settings, std::optional<int> world_size) {
  SLUICE_ASSIGN_OR_RETURN(LoadedConfig config, LoadSettings(settings));
  for (const auto& [key, origin] : config.origins) {
    if (!AppliesToScripts(key))
      return config.Refuse(key, "is for a job with a config file, and does not apply to a script");
  }
  JobSpec job;
  SLUICE_RETURN_IF_ERROR(CheckSettings(config));
  SLUICE_RETURN_IF_ERROR(ResolveMachine(config, job.purpose, job.device_type));
  SLUICE_ASSIGN_OR_RETURN(const std::optional<ScheduleFamily> file, ReadScheduleFile(config));
  SLUICE_ASSIGN_OR_RETURN(job.mesh, ResolveRanks(config, world_size, DeviceCount(job.device_type), file));
  job.config = config.values;
  job.layout = LayoutOptionsOf(job.config);
  job.layout.custom_schedule = file;
  return job;
}

Job::Job(const std::vector<std::string>& settings, const Launch& launch, const std::string& folder,
         const std::string& device_type) {
  Unlocked([&]() -> absl::Status {
    SLUICE_ASSIGN_OR_RETURN(spec_, ResolveScriptSettings(settings, launch.world_size));
    if (!device_type.empty()) spec_.device_type = at::Device(device_type).type();
    SessionOptions options = SessionOptionsOf(spec_, launch);
    options.folder = folder;
    SLUICE_ASSIGN_OR_RETURN(session_, JoinJob(std::move(options)));
    watch_ = std::make_unique<CallWatch>(*session_);
    return absl::OkStatus();
  });
}

Job::~Job() { Destroy(); }

void Job::Destroy() {
  PyThreadState* const python = PyEval_SaveThread();
  watch_.reset();
  snapshots.reset();
  pipeline_.reset();
  session_.reset();
  PyEval_RestoreThread(python);
  model_ = {};
  options_ = {};
}

void Job::TakeDevice() {
  Run([&]() -> absl::Status {
    const int before = at::get_num_threads();
    SLUICE_ASSIGN_OR_RETURN(options_, PrepareRank(spec_, *session_));
    // The script, or OMP_NUM_THREADS, may have asked for fewer threads than the rank's share.
    if (!spec_.config.train().has_threads() && before < at::get_num_threads()) at::set_num_threads(before);
    if (options_.device.is_cpu()) UseTensorArena();
    return absl::OkStatus();
  });
}

void Job::Start(const py::object& program, const Value& sample, int microbatches, const py::object& optimizer,
                bool recompute) {
  if (recompute) options_.layout.recompute = true;
  model_ = ModelOf(program);
  if (!optimizer.is_none()) options_.optimizer.external = std::make_shared<PythonOptimizer>(optimizer);
  options_.sample = {sample};
  options_.microbatches = microbatches;
  options_.load = [source = Object(program), seed = options_.seed](const ParameterInfo& info,
                                                                   const at::Tensor& destination) {
    destination.copy_(source.Call<at::Tensor>("initial_value", info.name, HashText(seed, info.name)));
    return absl::OkStatus();
  };
  Run([&]() -> absl::Status {
    SLUICE_RETURN_IF_ERROR(DescribeDevices(spec_, *session_, options_));
    SLUICE_ASSIGN_OR_RETURN(pipeline_, Pipeline::Create(*session_, model_, options_));
    return Unify();
  });
  ForgetReached();
}

// Each process made its own model, perhaps from other random numbers. Gives all copies of a parameter one value.
absl::Status Job::Unify() const {
  const c10::DeviceGuard on_device(options_.device);
  const c10::NoGradGuard no_graph;
  const MeshGroups& groups = pipeline_->groups();
  session_->Await("the first replica's parameters");
  std::vector<at::Tensor> tensors;
  for (const ParameterInfo& info : pipeline_->parameters().entries()) {
    const Parameter* own = info.FirstLocal();
    if (own != nullptr) tensors.push_back(own->value);
    if (own != nullptr && own->remainder.defined()) tensors.push_back(own->remainder);
  }
  if (groups.data->size() > 1 && !tensors.empty())
    SLUICE_RETURN_IF_ERROR(BroadcastCoalesced(*groups.data, tensors, /*root=*/0, kBroadcastBytes));
  SLUICE_RETURN_IF_ERROR(BroadcastTiedWeights(groups.pipeline->communicator(), pipeline_->parameters()));
  session_->Idle();
  return absl::OkStatus();
}

absl::StatusOr<std::pair<std::vector<std::string>, double>> Job::Reached(double rate) const {
  const std::vector<ParameterInfo>& entries = pipeline_->parameters().entries();
  std::string own(entries.size(), '0');
  for (size_t i = 0; i < entries.size(); ++i) own[i] = VersionOf(entries[i]) == versions_[i] ? '0' : '1';
  session_->Await("the other ranks' backward passes");
  const absl::StatusOr<std::vector<Value>> all =
      AllGatherValues(pipeline_->groups().world->communicator(), "the parameters that have a gradient",
                      c10::ivalue::Tuple::create(own, rate));
  if (!all.ok()) return session_->Fail(all.status());
  session_->Idle();
  std::vector<std::string> names;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (std::ranges::any_of(
            *all, [i](const Value& word) { return word.toTupleRef().elements()[0].toStringRef().at(i) == '1'; }))
      names.push_back(entries[i].name);
  }
  for (const Value& word : std::views::reverse(*all)) {
    if (const double theirs = word.toTupleRef().elements()[1].toDouble(); !std::isnan(theirs)) rate = theirs;
  }
  return std::pair(names, rate);
}

void Job::ForgetReached() {
  versions_.clear();
  for (const ParameterInfo& info : pipeline_->parameters().entries()) versions_.push_back(VersionOf(info));
}

}  // namespace sluice::python
