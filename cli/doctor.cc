#include "sluice/cli/doctor.h"

#include <dlfcn.h>
#include <sys/utsname.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <functional>
#include <iostream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/file.h"
#include "sluice/base/host.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/base/version.h"
#include "sluice/cli/supervisor/child.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/rpc/coordinator/job_status.h"
#include "sluice/runtime/device.h"
#include "torch/version.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxFileBytes = size_t{1} << 28;
constexpr absl::Duration kCheckTimeout = absl::Minutes(3);
constexpr int kSteps = 40;
constexpr int kStepOfKill = 5;

std::string TextOf(const fs::path& path) { return ReadFile(path, kMaxFileBytes).value_or(""); }

void DescribeHost(at::DeviceType device) {
  utsname system = {};
  uname(&system);
  std::error_code ignored;
  std::cout << "Sluice " << kVersion << ", LibTorch " << TORCH_VERSION << ", " << system.sysname << " "
            << system.release << "\n"
            << Count(CoreShare(1), "core") << ", " << FormatBytes(static_cast<double>(HostMemory::Now().total))
            << " of memory, " << FormatBytes(static_cast<double>(fs::space("/dev/shm", ignored).available))
            << " free in /dev/shm\n";
  const std::string driver = TextOf("/proc/driver/nvidia/version");
  std::cout << (driver.empty() ? "No NVIDIA driver" : driver.substr(0, driver.find('\n'))) << "\n";
  int nccl = 0;
  if (void* const query = dlsym(RTLD_DEFAULT, "ncclGetVersion")) reinterpret_cast<int (*)(int*)>(query)(&nccl);
  std::cout << (nccl == 0 ? "This build has no CUDA or NCCL"
                          : absl::StrFormat("NCCL %d.%d.%d", nccl / 10000, nccl / 100 % 100, nccl % 100))
            << "\n";
  for (int index = 0; device != at::kCPU && index < DeviceCount(device); ++index)
    std::cout << "GPU " << index << ": " << GpuModelOf(DeviceOfRank(device, index)).name << "\n";
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    if (setting.starts_with("NCCL_") || setting.starts_with("UCX_") || setting.starts_with("CUDA_VISIBLE_DEVICES="))
      std::cout << Printable(setting) << "\n";
  }
}

class Checks {
 public:
  Checks(fs::path folder, at::DeviceType device, int ranks)
      : folder_(std::move(folder)), device_(c10::DeviceTypeName(device, /*lower_case=*/true)), ranks_(ranks) {}

  // Each check returns what the report says about it.
  absl::StatusOr<std::string> Kernels() const {
    SLUICE_RETURN_IF_ERROR(Sluice({"bench", "kernels", "--device=" + device_, "--tokens=128"}).status());
    return "all match their references";
  }

  absl::StatusOr<std::string> Links() const {
    if (ranks_ == 1) return "there are none, with one rank";
    return Sluice({"bench", "comm", "--device=" + device_, absl::StrCat("--ranks=", ranks_), "--sizes=16MiB",
                   "--operations=transfer,all-reduce", "--pairs"});
  }

  absl::StatusOr<std::string> Gradients() const {
    SLUICE_RETURN_IF_ERROR(Sluice({"verify", job()}).status());
    return absl::StrCat("those of ", Count(ranks_, "rank"), " match plain autograd's");
  }

  absl::StatusOr<std::string> Recovery() const {
    SLUICE_RETURN_IF_ERROR(Sluice({"run", job(), "output=" + (folder_ / "calm").string()}).status());
    const fs::path output = folder_ / "killed";
    bool killed = false;
    const auto kill_a_rank = [&] {
      if (killed || std::ranges::count(TextOf(output / "metrics.jsonl"), '\n') < kStepOfKill) return;
      const auto ranks = FetchJobStatus(JobFile::Read(output).value_or(JobFile()));
      killed = ranks.ok() && ranks->back().pid > 0 && kill(static_cast<pid_t>(ranks->back().pid), SIGKILL) == 0;
    };
    SLUICE_ASSIGN_OR_RETURN(const std::string printed,
                            Sluice({"run", job(), "output=" + output.string()}, kill_a_rank));
    if (!absl::StrContains(printed, "from a snapshot"))
      return absl::InternalError("the job did not go on from a snapshot\n" + printed);
    const std::string weights = TextOf(output / "model/model.safetensors");
    if (weights.empty() || weights != TextOf(folder_ / "calm/model/model.safetensors"))
      return absl::InternalError("the weights differ from those of an undisturbed job");
    return absl::StrCat("rank ", ranks_ - 1, " was killed, and the job ended with the same bits");
  }

  // Writes a small Llama with random weights, which has a block for each rank, and a text for it.
  absl::Status WriteJob() const {
    const Json model = {{"model_type", "llama"},    {"num_hidden_layers", std::max(2, ranks_)},
                        {"hidden_size", 128},       {"intermediate_size", 256},
                        {"num_attention_heads", 2}, {"num_key_value_heads", 1},
                        {"vocab_size", 256},        {"max_position_embeddings", 64}};
    const Json config = {{"model", {{"path", "model"}, {"init", "random"}}},
                         {"data", {{"path", "text.txt"}, {"tokenizer", "bytes"}, {"sequence_length", 64}}},
                         {"parallel", {{"pipeline", ranks_}}},
                         {"train", {{"steps", kSteps}, {"device", device_}, {"deterministic", true}}},
                         {"checkpoint", {{"every", 0}}},
                         {"failure", {{"snapshot_every", 1}, {"action_timeout", "1m"}, {"rendezvous_timeout", "1m"}}},
                         {"output", "out"}};
    std::string text;
    for (int number = 0; number < 2000; ++number) absl::StrAppend(&text, number * number, " ");
    return WriteFolder(folder_,
                       {{"model/config.json", ToText(model)}, {"job.yaml", ToText(config)}, {"text.txt", text}});
  }

 private:
  std::string job() const { return folder_ / "job.yaml"; }

  // Runs a command of this program, calling `meanwhile` until it ends. Returns its output, which an error also has.
  absl::StatusOr<std::string> Sluice(const std::vector<std::string>& arguments,
                                     const std::function<void()>& meanwhile = nullptr) const {
    std::vector<std::string> command = OwnCommand();
    command.insert(command.end(), arguments.begin(), arguments.end());
    const fs::path log = folder_ / "log";
    SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Child> child,
                            Child::Start(command, {{"NCCL_DEBUG", GetEnv("NCCL_DEBUG").value_or("WARN")}},
                                         /*sheltered=*/false, log));
    const absl::Duration start = MonotonicNow();
    for (; !child->ended() && MonotonicNow() - start < kCheckTimeout; child->Update()) {
      if (meanwhile) meanwhile();
      absl::SleepFor(absl::Milliseconds(5));
    }
    const absl::Status outcome =
        child->ended() ? child->Outcome().value_or(absl::InternalError(child->HowItEnded()))
                       : absl::DeadlineExceededError("it did not end within " + absl::FormatDuration(kCheckTimeout));
    if (outcome.ok()) return TextOf(log);
    return absl::InternalError(absl::StrCat(outcome.message(), "\n", TextOf(log)));
  }

  const fs::path folder_;
  const std::string device_;
  const int ranks_;
};

}  // namespace

absl::Status RunDoctor(const DoctorFlags& flags) {
  const absl::StatusOr<at::DeviceType> device = ChooseDeviceType(flags.device);
  DescribeHost(device.value_or(at::kCPU));
  if (!device.ok()) return BadInput("--device ", device.status().message());
  const int ranks = flags.ranks.value_or(*device == at::kCPU ? 2 : DeviceCount(*device));
  std::cout << "\nChecking " << Count(ranks, *device == at::kCPU ? "CPU rank" : "GPU") << "\n" << std::flush;
  return InScratchFolder([&](const std::string& folder) {
    const Checks checks(folder, *device, ranks);
    SLUICE_RETURN_IF_ERROR(checks.WriteJob());
    int failed = 0;
    for (const auto& [name, check] :
         {std::pair("kernels", &Checks::Kernels), std::pair("links", &Checks::Links),
          std::pair("gradients", &Checks::Gradients), std::pair("recovery", &Checks::Recovery)}) {
      const absl::Duration start = MonotonicNow();
      const absl::StatusOr<std::string> note = (checks.*check)();
      const std::string_view text = absl::StripTrailingAsciiWhitespace(note.ok() ? *note : note.status().message());
      failed += note.ok() ? 0 : 1;
      std::cout << absl::StrFormat("%s  %s (%.0f s):%s%s\n", note.ok() ? "passed" : "FAILED", name,
                                   absl::ToDoubleSeconds(MonotonicNow() - start),
                                   absl::StrContains(text, '\n') ? "\n    " : " ",
                                   absl::StrReplaceAll(Printable(text), {{"\n", "\n    "}}))
                << std::flush;
    }
    if (failed > 0) return absl::InternalError(Count(failed, "check") + " failed; please attach this report to a bug");
    std::cout << "All checks passed.\n";
    return absl::OkStatus();
  });
}

}  // namespace sluice
