// The extension module sluice._native.

#include <cstdlib>
#include <string>
#include <vector>

#include "absl/log/globals.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/base/version.h"
#include "sluice/cli/commands.h"
#include "sluice/cli/exit.h"
#include "sluice/cli/supervisor/signals.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/python/native/driver_methods.h"
#include "sluice/python/native/family.h"
#include "sluice/python/native/job.h"
#include "sluice/python/native/job_methods.h"
#include "sluice/python/native/model.h"

namespace sluice::python {
namespace {

void BindLaunch(py::module_& module) {
  py::class_<Launch>(module, "Launch")
      .def(py::init([] { return ValueOrRaise(DetectLaunch()); }))
      .def_readonly("rank", &Launch::rank)
      .def_readonly("world_size", &Launch::world_size)
      .def_readonly("local_size", &Launch::local_size)
      .def_readwrite("coordinator", &Launch::coordinator)
      .def_property_readonly("has_store", [](const Launch& self) { return self.store.has_value(); })
      .def("set_ordinal", [](Launch& self, int ordinal) {
        // An earlier pipeline's coordinator then counts as left over from an earlier attempt.
        self.attempt.resize(3);
        self.attempt.push_back(ordinal);
        if (self.store) self.store->key += "/" + std::to_string(ordinal);
      });
}

int RunCommand(const std::vector<std::string>& own_command, std::vector<std::string> arguments,
               const py::object& family) {
  SetOwnCommand(own_command);
  RegisterFamily(family);
  PrintTracebacks();
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
  const py::gil_scoped_release release;
  return Main(static_cast<int>(arguments.size()), argv.data());
}

int RunScript(const std::vector<std::string>& command, const std::vector<std::string>& settings, int port) {
  const py::gil_scoped_release release;
  const absl::StatusOr<JobSpec> job = ResolveScriptSettings(settings, std::nullopt);
  if (!job.ok()) return Conclude(job.status());
  // A script may not be safe to run twice, so it is restarted only on request.
  const proto::FailureConfig& failure = job->config.failure();
  return Conclude(
      SuperviseScript(command, job->mesh.world_size(), port, failure.has_max_restarts() ? failure.max_restarts() : 0));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  // gRPC would log its own account of a failure beside Sluice's message.
  if (std::getenv("GRPC_VERBOSITY") == nullptr) absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  module.attr("VERSION") = kVersion;
  module.attr("RELAYED_INTERRUPT") = kRelayedInterrupt;
  BindLaunch(module);
  BindLayerContext(module);
  BindJob(module);
  BindDriver(module);
  module.def("run_command", RunCommand);
  module.def("run_script", RunScript);
  module.def("conclude", [](int code, const std::string& message) {
    return Conclude({static_cast<absl::StatusCode>(code), message});
  });
  module.def("format_bytes", FormatBytes);
}

}  // namespace sluice::python
