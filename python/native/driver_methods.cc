#include "sluice/python/native/driver_methods.h"

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "sluice/base/status.h"
#include "sluice/driver/driver.h"
#include "sluice/python/native/generation.h"
#include "sluice/trainer/settings.h"

namespace sluice::python {
namespace {

using Entry = std::tuple<Value, Value, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;
using Clip = std::tuple<double, double, double>;

DriverBatch BatchOf(const std::vector<Entry>& entries, int microbatches, const Clip& clip = {}) {
  DriverBatch batch{.microbatches = microbatches, .clip = std::make_from_tuple<ClipOptions>(clip)};
  for (const Entry& entry : entries) batch.entries.push_back(std::make_from_tuple<Samples>(entry));
  return batch;
}

std::pair<double, double> TotalOf(const Losses& losses) { return {losses.total.loss.sum, losses.total.loss.weight}; }

absl::Status InitOptimizer(Driver& driver, const std::vector<std::string>& settings) {
  SLUICE_ASSIGN_OR_RETURN(LoadedConfig config, LoadSettings(settings));
  SLUICE_RETURN_IF_ERROR(CheckSettings(config));
  return driver.InitOptimizer(OptimizerOptionsOf(config.values));
}

}  // namespace

void BindDriver(py::module_& module) {
  py::class_<Driver>(module, "Driver")
      .def(py::init(
          [](const std::string& folder, const std::string& address, const std::string& token, double patience) {
            return Unlocked([&] { return Driver::Connect({folder, address, token, absl::Seconds(patience)}); });
          }))
      .def_property_readonly("steps", &Driver::steps)
      .def("parameters",
           [](const Driver& self) {
             std::vector<std::tuple<std::string, std::vector<int64_t>, bool>> all;
             for (const auto& [name, shape, trainable] : self.parameters()) all.emplace_back(name, shape, trainable);
             return all;
           })
      .def("init_optimizer",
           [](Driver& self, const std::vector<std::string>& settings) {
             Unlocked([&] { return InitOptimizer(self, settings); });
           })
      .def("set_learning_rate", [](Driver& self, double lr) { Unlocked([&] { return self.SetLearningRate(lr); }); })
      .def("forward_backward",
           [](Driver& self, const std::vector<Entry>& entries, int microbatches, bool more_before_step, bool sums,
              const Clip& clip) {
             const BackwardOptions options{more_before_step, sums ? LossReduction::kSum : LossReduction::kMean};
             return TotalOf(
                 Unlocked([&] { return self.ForwardBackward(BatchOf(entries, microbatches, clip), options); }));
           })
      .def("forward",
           [](Driver& self, const std::vector<Entry>& entries, int microbatches, bool loss, bool adapters) {
             const Driver::Evaluation result = Unlocked(
                 [&] { return self.Forward(BatchOf(entries, microbatches), {.loss = loss, .adapters = adapters}); });
             return std::pair(TotalOf(result.losses), result.outputs);
           })
      .def("generate",
           [](Driver& self, const py::object& request) {
             const GenerateCall call(request);
             return ToList(Unlocked([&] { return self.Generate(call.prompts, call.options); }));
           })
      .def("step",
           [](Driver& self, const std::map<std::string, double>& metrics) {
             return Unlocked([&] { return self.StepWithMetrics(metrics); });
           })
      .def("zero_gradients", [](Driver& self) { Unlocked([&] { return self.ZeroGradients(); }); })
      .def("fetch_parameter",
           [](Driver& self, const std::string& name) { return Unlocked([&] { return self.FetchParameter(name); }); })
      .def("fetch_gradient",
           [](Driver& self, const std::string& name) { return Unlocked([&] { return self.FetchGradient(name); }); })
      .def("save", [](Driver& self) { Unlocked([&] { return self.Save(); }); })
      .def("load", [](Driver& self, std::optional<int64_t> step) { Unlocked([&] { return self.Load(step); }); })
      .def("finish", [](Driver& self) { Unlocked([&] { return self.Finish(); }); });
}

}  // namespace sluice::python
