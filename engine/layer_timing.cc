#include "sluice/engine/layer_timing.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/randn.h"
#include "ATen/ops/zeros.h"
#include "c10/util/accumulate.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/comm/value_codec.h"
#include "sluice/engine/execution/stage.h"
#include "sluice/engine/local_model.h"
#include "sluice/nn/backend/matmul.h"
#include "sluice/optimizer/optimizer.h"
#include "sluice/runtime/memory_tracker.h"
#include "sluice/runtime/tensor_arena.h"

namespace sluice {
namespace {

// The time to spend on timing each kind of layer, unless the fewest passes take longer. A layer that stands for others
// of its kind gets more passes, since an error in its time adds up.
constexpr double kBudgetMs = 250;
constexpr int64_t kFewestPasses = 2;
constexpr int64_t kFewestPassesOfAKind = 5;
constexpr int64_t kMostPasses = 50;
// The most memory to sweep in order to flush the caches. It is more than a processor's share of them.
constexpr double kMostCacheBytes = 48 << 20;
// Larger parameters stay zero, since drawing their values would take longer than timing them.
constexpr int64_t kLargestInitialised = 1 << 20;

// Ranks whose times for the whole model differ by less than this factor count as alike, since timings are noisy.
constexpr double kNotableSlowdown = 1.3;

// The first kTimeFields are times, and the others sizes.
constexpr size_t kTimeFields = 4;
constexpr std::array kFields = {&LayerProfile::forward,
                                &LayerProfile::input_grad,
                                &LayerProfile::weight_grad,
                                &LayerProfile::step,
                                &LayerProfile::held,
                                &LayerProfile::held_for_weights,
                                &LayerProfile::scratch,
                                &LayerProfile::output_bytes,
                                &LayerProfile::state_bytes,
                                &LayerProfile::gradient_bytes,
                                &LayerProfile::optimizer_bytes,
                                &LayerProfile::offloadable};

// Returns the 20th percentile of the times. Other load on the machine only ever adds time, and may do so to most of a
// few passes.
double Undisturbed(std::vector<double> times) {
  std::ranges::sort(times);
  return times[(times.size() - 1) / 5];
}

double BytesOf(const Value& value) {
  double bytes = 0;
  for (const at::Tensor& tensor : TensorsOf(value)) bytes += static_cast<double>(tensor.nbytes());
  return bytes;
}

// Returns the bucket options for a probe, which holds a single layer.
BucketOptions BucketingFor(const OptimizerOptions& options, int replicas, int expert, Precision precision) {
  return {.stages = {0},
          .replicas = replicas,
          .zero = options.shard,
          .bytes = INT64_MAX,
          .precision = precision.matmul,
          .fp32_weights = static_cast<bool>(options.torch),
          .expert = expert};
}

// Measures the milliseconds from one Lap() to the next, and synchronises the device at each.
class Stopwatch {
 public:
  explicit Stopwatch(Communicator& communicator) : communicator_(communicator) { Lap(); }

  double Lap() {
    // A failure shows at the next call that can return it.
    communicator_.Synchronize().IgnoreError();
    const absl::Duration now = MonotonicNow();
    return absl::ToDoubleMilliseconds(now - std::exchange(last_, now));
  }

 private:
  Communicator& communicator_;
  absl::Duration last_;
};

// The times of the forward (F), input-gradient (I) and weight-gradient (W) passes.
using Times = std::array<double, 3>;

// Builds one layer as a stage of its own, and measures its time and memory.
class LayerProbe {
 public:
  // `others` stands for the rank's other layers. It is swept between two passes of this layer, to evict the layer from
  // the caches as they would.
  LayerProbe(const MeshGroups& groups, Precision precision, const at::Tensor& others, Value input,
             const Microbatch& sample)
      : groups_(groups),
        precision_(precision),
        others_(others),
        device_(groups.world->device()),
        input_(std::move(input)),
        work_{.host_target = sample.target, .host_side_inputs = sample.side_inputs} {
    const auto upload = [&](const at::Tensor& tensor) { return tensor.detach().to(device_); };
    work_.target = MapTensors(sample.target, upload);
    for (const auto& [name, value] : sample.side_inputs) work_.side_inputs[name] = MapTensors(value, upload);
  }

  LayerProbe(const LayerProbe&) = delete;
  LayerProbe& operator=(const LayerProbe&) = delete;
  // Restores adopted tensors, since a factory may hand out the same module again.
  ~LayerProbe() {
    for (Parameter& parameter : parameters_) parameter.GiveBack();
  }

  // Returns the layer's profile, and its output for the next layer's probe.
  absl::StatusOr<std::pair<LayerProfile, Value>> Measure(const Model& model, int index, bool last,
                                                         const OptimizerOptions& options, int replicas) {
    Communicator& world = groups_.world->communicator();
    LayerProfile profile;
    std::optional<MemoryTracker> tracker(std::in_place, device_);
    SLUICE_RETURN_IF_ERROR(Build(model, index, last, options, replicas));
    profile.state_bytes = static_cast<double>(tracker->now());
    for (const Bucket& bucket : buckets_) {
      profile.gradient_bytes += BytesOf(bucket.gradients);
      if (bucket.values.defined() && !options.torch)
        profile.optimizer_bytes +=
            BytesOf(bucket.remainders) + options.StateTensors() * BytesOf(Within(bucket.gradients, bucket.stepped));
    }

    tracker.emplace(device_);
    Stopwatch first_pass(world);
    SLUICE_RETURN_IF_ERROR(Pass([&](bool forward, double others) {
                             (forward ? profile.held : profile.held_for_weights) =
                                 std::max(0.0, static_cast<double>(tracker->now()) - others - CastBytes());
                           }).status());
    profile.scratch = std::max(0.0, static_cast<double>(tracker->peak()) - profile.held - CastBytes());
    profile.state_bytes += CastBytes();
    if (model.divisible_stages) profile.offloadable = profile.held;
    tracker.reset();

    const auto wanted = static_cast<int64_t>(kBudgetMs / (first_pass.Lap() + 1e-3));
    const int64_t fewest = model.layers[index].kind.empty() ? kFewestPasses : kFewestPassesOfAKind;
    SLUICE_ASSIGN_OR_RETURN(const Value passes, BroadcastValue(world, "the number of timed passes",
                                                               std::clamp(wanted, fewest, kMostPasses)));
    std::array<std::vector<double>, 4> times;
    for (int64_t i = 0; i < passes.toInt(); ++i) {
      SLUICE_ASSIGN_OR_RETURN(const Times pass, Pass([](bool, double) {}));
      for (size_t part = 0; part < pass.size(); ++part) times[part].push_back(pass[part]);
    }
    const at::Tensor divisor = at::ones({}, at::device(device_).dtype(at::kDouble));
    for (int i = 0; i < fewest; ++i) {
      others_.add_(1);
      Stopwatch watch(world);
      optimizer_->Step(divisor);
      times[3].push_back(watch.Lap());
    }
    for (size_t part = 0; part < times.size(); ++part) profile.*kFields[part] = Undisturbed(times[part]);

    // The last layer's output goes nowhere.
    if (last) return std::pair(profile, Value());
    SLUICE_ASSIGN_OR_RETURN(const Stage::Result result, stage_->Forward(0, FreshWork()));
    profile.output_bytes = BytesOf(result.output);
    // The planner adds the output's gradient, where a stage ends.
    profile.scratch = std::max(0.0, profile.scratch - profile.output_bytes);
    return std::pair(profile, result.output);
  }

 private:
  absl::Status Build(const Model& model, int index, bool last, OptimizerOptions options, int replicas) {
    stage_ = std::make_unique<Stage>(model.Build(index, index + 1, device_, 0, parameters_), LossTable(model), last,
                                     groups_, precision_);
    // The probe's layer is the only one that its buckets know.
    for (Parameter& parameter : parameters_) parameter.layer = 0;
    SLUICE_ASSIGN_OR_RETURN(table_, MergeTable(groups_, {ParameterTable::Declare(parameters_)}, 0, parameters_));
    buckets_ =
        AllocateParameters(table_, device_, BucketingFor(options, replicas, groups_.mesh.expert_size(), precision_));
    options.lr = options.min_lr = 0;
    // The user's own optimizer is taken to cost what AdamW does.
    options.torch = nullptr;
    options.external = nullptr;
    optimizer_ = std::make_unique<Optimizer>(buckets_, options);
    for (const ParameterInfo& info : table_.entries()) {
      const Parameter* own = info.FirstLocal();
      if (own != nullptr && !own->spec.expert && (info.numel() <= kLargestInitialised || info.buffer))
        SetLocalPart(info, own->InitialValue(0), *groups_.tensor);
    }
    if (std::ranges::none_of(parameters_, [](const Parameter& each) { return each.spec.expert.has_value(); }))
      return absl::OkStatus();
    // Parameters that stay zero may have made all tokens alike, and those would all choose the same experts.
    input_ = MapTensors(input_, [generator = at::detail::createCPUGenerator(0)](const at::Tensor& tensor) {
      if (!tensor.is_floating_point()) return tensor;
      return at::randn(tensor.sizes(), generator).to(tensor.options()).requires_grad_(tensor.requires_grad());
    });
    return absl::OkStatus();
  }

  // Returns the bytes of the 16-bit casts of fp32 weights, which count once and not for each microbatch.
  double CastBytes() const {
    double bytes = 0;
    for (const Parameter& parameter : parameters_) bytes += BytesOf(parameter.rounded);
    return bytes;
  }

  // Returns work with a fresh copy of the input, since a layer may change its input in place.
  Stage::Work FreshWork() const {
    Stage::Work work = work_;
    work.input = MapTensors(input_, [](const at::Tensor& tensor) {
      return tensor.detach().clone().requires_grad_(tensor.requires_grad());
    });
    return work;
  }

  // Times one microbatch. `after` is called after F and after I, with the bytes that only this pass's own set-up holds.
  absl::StatusOr<Times> Pass(const std::function<void(bool forward, double others)>& after) {
    Times times = {};
    others_.add_(1);
    Stage::Work work = FreshWork();
    Stopwatch watch(groups_.world->communicator());
    SLUICE_ASSIGN_OR_RETURN(Stage::Result result, stage_->Forward(0, std::move(work)));
    times[0] = watch.Lap();
    after(/*forward=*/true, BytesOf(input_));
    others_.add_(1);
    std::vector<Value> gradients;
    for (const at::Tensor& tensor : TensorsOf(result.output))
      gradients.push_back(tensor.requires_grad() ? Value(tensor.new_ones(tensor.sizes())) : Value());
    result = {};
    watch.Lap();
    SLUICE_RETURN_IF_ERROR(
        stage_->Backward(0, c10::ivalue::Tuple::create(std::move(gradients)), /*defer_weights=*/true, nullptr)
            .status());
    times[1] = watch.Lap();
    after(/*forward=*/false, 0);
    SLUICE_RETURN_IF_ERROR(stage_->WeightGradients(0));
    times[2] = watch.Lap();
    return times;
  }

  const MeshGroups& groups_;
  const Precision precision_;
  const at::Tensor& others_;
  const at::Device device_;
  Value input_;
  // The microbatch without its input, which FreshWork() adds.
  Stage::Work work_;
  std::deque<Parameter> parameters_;
  ParameterTable table_;
  std::vector<Bucket> buckets_;
  std::unique_ptr<Optimizer> optimizer_;
  std::unique_ptr<Stage> stage_;
};

// Returns the one-way time, in milliseconds, of a tensor of `bytes` over the slower of the links to this rank's
// neighbours. Pairs that start at an even pipeline rank go first.
absl::StatusOr<double> TimeLinks(Communicator& pipeline, double bytes) {
  const at::Tensor tensor = at::zeros({static_cast<int64_t>(bytes)}, at::device(pipeline.device()).dtype(at::kByte));
  double slowest = 0;
  for (const int parity : {0, 1}) {
    const bool leads = pipeline.rank() % 2 == parity;
    const int peer = pipeline.rank() + (leads ? 1 : -1);
    if (peer < 0 || peer >= pipeline.size()) continue;
    const Session::Interruption waiting(pipeline.session(), "the timing of a link");
    std::vector<double> trips;
    for (Stopwatch watch(pipeline); trips.size() < 7; trips.push_back(watch.Lap())) {
      if (leads) SLUICE_RETURN_IF_ERROR(SendValue(pipeline, peer, "probe", tensor));
      SLUICE_ASSIGN_OR_RETURN(const Value echo, ReceiveValue(pipeline, peer, "probe"));
      if (!leads) SLUICE_RETURN_IF_ERROR(SendValue(pipeline, peer, "probe", echo));
    }
    slowest = std::max(slowest, Undisturbed(trips) / 2);
  }
  SLUICE_RETURN_IF_ERROR(pipeline.Flush());
  return slowest;
}

// Returns the bytes of a parameter's value, and of any remainder, on one of `tensor` tensor-parallel ranks.
double LocalBytes(const ParameterSpec& spec, int tensor, Precision precision) {
  const ParameterInfo info{
      .dtype = spec.dtype, .trainable = spec.trainable, .buffer = spec.buffer, .compact = spec.compact};
  const at::ScalarType dtype = spec.trainable ? spec.dtype : StoredDtype(info, {.precision = precision.matmul});
  return static_cast<double>(c10::multiply_integers(spec.shape) * c10::elementSize(dtype)) /
         (spec.partition ? tensor : 1);
}

// Adds the model's tied weights to `profile`. `state` is the size of the optimizer's state, in copies of a parameter.
void NoteTies(const std::deque<Parameter>& parameters, double state, int tensor, Precision precision,
              ModelProfile& profile) {
  std::map<std::string, int> first_users;
  for (const Parameter& parameter : parameters) {
    const int first = first_users.try_emplace(parameter.spec.name, parameter.layer).first->second;
    if (first == parameter.layer) continue;
    const double bytes = LocalBytes(parameter.spec, tensor, precision);
    const double trained = parameter.spec.trainable ? bytes : 0;
    const bool split = parameter.spec.compact && precision.matmul == at::kBFloat16;
    profile.ties.push_back(
        {first, parameter.layer, bytes + trained * state, trained * (state + (split ? 0.5 : 0)), trained});
  }
}

// Sets the profile's slowdowns from every rank's time for the whole model. A pipeline rank is as slow as the slowest
// device that shares its layers.
absl::Status NoteSlowdowns(const MeshGroups& groups, ModelProfile& profile) {
  const std::vector<double> times = profile.LayerTimes();
  SLUICE_ASSIGN_OR_RETURN(
      const std::vector<Value> all,
      AllGatherValues(groups.world->communicator(), "the ranks' speeds", std::reduce(times.begin(), times.end())));
  std::vector<double> slowest(groups.pipeline->size());
  double mean = 0;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    double& place = slowest[rank * slowest.size() / all.size()];
    place = std::max(place, all[rank].toDouble());
    mean += all[rank].toDouble() / static_cast<double>(all.size());
  }
  if (std::ranges::max(slowest) <= kNotableSlowdown * std::ranges::min(slowest)) return absl::OkStatus();
  for (const double time : slowest) profile.slowdowns.push_back(time / mean);
  return absl::OkStatus();
}

// Gives every rank the mean over all ranks of the compute times, and the maximum of the sizes and the transfer time.
absl::Status CombineProfiles(Communicator& world, ModelProfile& profile) {
  std::vector<std::pair<double*, bool>> numbers = {
      {&profile.transfer, false}, {&profile.overhead, true}, {&profile.base_bytes, false}};
  for (LayerProfile& layer : profile.layers) {
    for (size_t i = 0; i < kFields.size(); ++i) numbers.emplace_back(&(layer.*kFields[i]), i < kTimeFields);
  }
  std::vector<double> own(numbers.size());
  std::ranges::transform(numbers, own.begin(), [](const auto& number) { return *number.first; });
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> all, GatherValues(world, "the layers' costs", own));
  std::ranges::fill(own, 0);
  for (const Value& value : all) {
    const std::vector<double> theirs = value.toDoubleVector();
    for (size_t i = 0; i < own.size(); ++i)
      own[i] = numbers[i].second ? own[i] + theirs.at(i) / world.size() : std::max(own[i], theirs.at(i));
  }
  SLUICE_ASSIGN_OR_RETURN(const Value agreed, BroadcastValue(world, "the layers' costs", own));
  for (size_t i = 0; const double number : agreed.toDoubleVector()) *numbers.at(i++).first = number;
  return absl::OkStatus();
}

}  // namespace

ModelProfile EstimateLayers(const Model& model) {
  ModelProfile profile{.opaque_stages = model.build_stage && !model.divisible_stages};
  for (const LayerSpec& layer : model.layers)
    profile.layers.push_back({layer.cost, layer.cost, layer.cost, layer.cost, layer.cost});
  return profile;
}

bool CanProbe(const ModelProfile& known, const LayoutOptions& layout) {
  if (!layout.memory_limit && layout.device_memory.empty()) return true;
  const double limit = layout.memory_limit ? *layout.memory_limit : std::ranges::min(layout.device_memory);
  return std::ranges::all_of(known.layers, [&](const LayerProfile& layer) {
    // The probe also has an input, its copy, the outputs of other kinds of layer, and their gradients.
    const double activations = layer.held + layer.held_for_weights + layer.scratch + 8 * known.layers[0].output_bytes;
    return (known.base_bytes + layer.state_bytes + activations) * (1 + known.margin) <= limit;
  });
}

ModelProfile WithTimesOf(const ModelProfile& measured, ModelProfile known) {
  for (size_t layer = 0; layer < known.layers.size(); ++layer) {
    for (size_t i = 0; i < kTimeFields; ++i) known.layers[layer].*kFields[i] = measured.layers[layer].*kFields[i];
  }
  known.transfer = measured.transfer;
  known.overhead = measured.overhead;
  known.slowdowns = measured.slowdowns;
  known.measured = true;
  return known;
}

double BaseBytes(at::Device device, Precision precision) {
  if (device.is_cpu()) return static_cast<double>(ResidentBytesInUse());
  // cuBLAS allocates its workspace at its first call. A matmul with a bias goes through cuBLASLt, which has another.
  for (const bool biased : {false, true}) {
    const at::Tensor square = at::zeros({16, 16}, at::device(device).dtype(precision.matmul));
    Matmul(square.clone(), square, square, {.added = biased ? square[0] : at::Tensor()});
  }
  return static_cast<double>(AllocatedBytes(device));
}

absl::StatusOr<ModelProfile> MeasureLayers(const MeshGroups& groups, const Model& model, const Microbatch& sample,
                                           const OptimizerOptions& optimizer, int replicas, Precision precision) {
  Session& session = groups.world->communicator().session();
  const at::Device device = groups.world->device();
  const auto upload = [&](const at::Tensor& tensor) { return tensor.detach().to(device); };

  // Otherwise the workspaces would count as the first layer's activations.
  BaseBytes(device, precision);

  double own_bytes = 0;
  const std::deque<Parameter> parameters = model.DeclaredParameters();
  // Estimates the bytes of one rank's parameters and their gradients.
  for (const Parameter& parameter : parameters)
    own_bytes += 2 * LocalBytes(parameter.spec, groups.tensor->size(), precision) / groups.pipeline->size();
  at::Tensor others = at::zeros({device.is_cpu() ? static_cast<int64_t>(std::min(own_bytes, kMostCacheBytes) / 4) : 0});

  // What every action costs, even with nothing to do, is counted once for a stage and not for each of its layers.
  session.Work("the timing of an empty layer");
  const Model nothing{
      {{"empty", [](LayerBuilder&) -> Layer { return [](const Value& input, LayerContext&) { return input; }; }}}};
  SLUICE_ASSIGN_OR_RETURN(const auto empty,
                          LayerProbe(groups, precision, others, at::zeros({1}, at::device(device)).requires_grad_(), {})
                              .Measure(nothing, 0, /*last=*/false, optimizer, replicas));
  ModelProfile profile{.overhead = (empty.first.forward + empty.first.input_grad) / 2,
                       .measured = true,
                       .host_bandwidth = device.is_cpu() ? 0 : kHostBandwidth,
                       .margin = MemoryMargin(device.is_cpu()),
                       .opaque_stages = model.build_stage && !model.divisible_stages};

  std::map<std::string, std::pair<LayerProfile, Value>> kinds;
  std::pair<LayerProfile, Value> last(LayerProfile(), MapTensors(sample.input, upload));
  for (const LayerSpec& spec : model.layers) {
    session.Work("the timing of layer " + spec.name);
    const bool is_last = &spec == &model.layers.back();
    if (kinds.contains(spec.kind) && !is_last) {
      last = kinds[spec.kind];
    } else {
      if (spec.sample_input) last.second = spec.sample_input(MapTensors(sample.input, upload));
      SLUICE_ASSIGN_OR_RETURN(
          last, LayerProbe(groups, precision, others, last.second,
                           {{}, is_last ? sample.target : Value(), sample.side_inputs})
                    .Measure(model, static_cast<int>(profile.layers.size()), is_last, optimizer, replicas));
      last.first.forward = std::max(0.0, last.first.forward - empty.first.forward);
      last.first.input_grad = std::max(0.0, last.first.input_grad - empty.first.input_grad);
      if (!spec.kind.empty()) kinds[spec.kind] = last;
    }
    profile.layers.push_back(last.first);
  }
  kinds.clear();
  others.reset();

  NoteTies(parameters, 1.0 * optimizer.StateTensors() / (optimizer.shard ? replicas : 1), groups.tensor->size(),
           precision, profile);
  // A barrier. A link-timing message that came early would count as part of the layer that its receiver is measuring.
  SLUICE_RETURN_IF_ERROR(session.AllGather("").status());
  std::vector<double> outputs(profile.layers.size());
  std::ranges::transform(profile.layers, outputs.begin(), &LayerProfile::output_bytes);
  std::ranges::sort(outputs);
  SLUICE_ASSIGN_OR_RETURN(profile.transfer, TimeLinks(groups.pipeline->communicator(), outputs[outputs.size() / 2]));
  profile.base_bytes = BaseBytes(device, precision);
  // Resets a GPU's peak, which would otherwise be that of a layer that this rank may not get.
  const MemoryTracker afresh(device);
  SLUICE_RETURN_IF_ERROR(NoteSlowdowns(groups, profile));
  SLUICE_RETURN_IF_ERROR(CombineProfiles(groups.world->communicator(), profile));
  return profile;
}

}  // namespace sluice
