#include "sluice/comm/ucx/worker.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <utility>
#include <vector>

#include "sluice/base/status.h"
#include "ucm/api/ucm.h"
#include "ucs/config/global_opts.h"

extern "C" {
#include "ucs/debug/debug.h"
}

// Interposes a function that UCX calls while it is being loaded, before any other code of ours can run. By default UCX
// then patches mmap and related calls with memory hooks, which we do not need and which takes longer than loading
// LibTorch.
extern "C" void ucm_set_global_opts(const ucm_global_config_t* ucm_opts) {
  ucm_global_config_t options = *ucm_opts;
  options.enable_events = 0;
  // Forwards to UCX's own definition. If a program links UCX ahead of Sluice, this wrapper is never called.
  reinterpret_cast<decltype(&ucm_set_global_opts)>(dlsym(RTLD_NEXT, "ucm_set_global_opts"))(&options);
}

namespace sluice {
namespace {

// Merely loading UCX installs handlers for SIGHUP, and perhaps for the fatal signals. This initializer removes them. If
// a program links UCX ahead of Sluice, the initializer also stops UCX from installing more memory hooks.
[[maybe_unused]] const bool kUcxTamed = [] {
  if (ucs_global_opts.debug_signo > 0) ucs_debug_disable_signal(static_cast<int>(ucs_global_opts.debug_signo));
  const bool traps = (ucs_global_opts.handle_errors & ~UCS_BIT(UCS_HANDLE_ERROR_NONE)) != 0;
  for (unsigned i = 0; traps && i < ucs_global_opts.error_signals.count; ++i) {
    ucs_debug_disable_signal(ucs_global_opts.error_signals.signals[i]);
  }
  ucm_global_opts.enable_events = 0;
  return true;
}();

// Returns a value for UCX_NET_DEVICES: the network interface, and the RDMA devices behind it.
std::string DevicesOf(const std::string& interface) {
  std::string devices = interface;
  std::error_code ignored;
  for (const auto& entry :
       std::filesystem::directory_iterator("/sys/class/net/" + interface + "/device/infiniband", ignored)) {
    absl::StrAppend(&devices, ",", entry.path().filename().string(), ":1");
  }
  return devices;
}

absl::Status Configure(ucp_config_t* config, bool shared_memory_only, const std::string& interface) {
  // UCX fills a POSIX segment before it unlinks it, so a rank that is killed meanwhile leaves a file in /dev/shm. A
  // System V segment is marked for removal at once.
  std::error_code ignored;
  const bool system_v = std::filesystem::exists("/proc/sysvipc/shm", ignored);
  std::vector<std::pair<std::string, std::string>> settings = {
      {"TLS",
       shared_memory_only ? (system_v ? "sysv,cma,xpmem,self" : "sm,self") : (system_v ? "^cuda,posix" : "^cuda")},
      // UCX skips shared memory for endpoints that must report a dead peer, unless this option is on.
      {"MM_ERROR_HANDLING", "y"},
      // The registration cache and the memory type cache both depend on the memory hooks, which are disabled.
      {"RCACHE_ENABLE", "n"},
      {"MEMTYPE_CACHE", "n"},
  };
  if (!interface.empty() && (!shared_memory_only || std::getenv("UCX_TLS") != nullptr))
    settings.emplace_back("NET_DEVICES", DevicesOf(interface));
  for (const auto& [name, value] : settings) {
    if (std::getenv(("UCX_" + name).c_str()) != nullptr) continue;
    SLUICE_RETURN_IF_ERROR(UcxStatus(ucp_config_modify(config, name.c_str(), value.c_str()), "setting " + name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status UcxStatus(ucs_status_t status, std::string_view doing) {
  return status == UCS_OK ? absl::OkStatus()
                          : absl::InternalError(absl::StrCat("UCX failed ", doing, ": ", ucs_status_string(status)));
}

absl::StatusOr<std::unique_ptr<UcxWorker>> UcxWorker::Create(bool shared_memory_only, const std::string& interface) {
  // UCX would print its own account of a lost peer on every rank, beside the job's one message.
  if (std::getenv("UCX_LOG_LEVEL") == nullptr) ucs_global_opts_set_value("LOG_LEVEL", "fatal");

  ucp_config_t* read = nullptr;
  SLUICE_RETURN_IF_ERROR(UcxStatus(ucp_config_read(nullptr, nullptr, &read), "reading its settings"));
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> config(read, ucp_config_release);
  SLUICE_RETURN_IF_ERROR(Configure(config.get(), shared_memory_only, interface));

  std::unique_ptr<UcxWorker> result(new UcxWorker);
  const ucp_params_t parameters{.field_mask = UCP_PARAM_FIELD_FEATURES,
                                .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  SLUICE_RETURN_IF_ERROR(
      UcxStatus(ucp_init(&parameters, config.get(), &result->context_), "to start (UCX_LOG_LEVEL=info shows why)"));
  const ucp_worker_params_t worker{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  SLUICE_RETURN_IF_ERROR(UcxStatus(ucp_worker_create(result->context_, &worker, &result->worker_), "making a worker"));
  SLUICE_RETURN_IF_ERROR(UcxStatus(ucp_worker_get_efd(result->worker_, &result->event_fd_), "making a wake-up event"));

  ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  SLUICE_RETURN_IF_ERROR(UcxStatus(ucp_worker_query(result->worker_, &attributes), "reading its address"));
  result->address_.assign(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(result->worker_, attributes.address);
  return result;
}

UcxWorker::~UcxWorker() {
  if (worker_ != nullptr) ucp_worker_destroy(worker_);
  if (context_ != nullptr) ucp_cleanup(context_);
}

}  // namespace sluice
