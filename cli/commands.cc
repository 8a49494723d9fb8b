#include "sluice/cli/commands.h"

#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/base/version.h"
#include "sluice/cli/bench.h"
#include "sluice/cli/bench_kernels.h"
#include "sluice/cli/doctor.h"
#include "sluice/cli/exit.h"
#include "sluice/cli/export.h"
#include "sluice/cli/generate.h"
#include "sluice/cli/plan.h"
#include "sluice/cli/run.h"
#include "sluice/cli/status.h"
#include "sluice/cli/supervisor/openmp.h"
#include "sluice/cli/tokenize.h"
#include "sluice/cli/verify.h"
#include "sluice/cli/worker.h"
#include "sluice/config/config_reference.h"
#include "sluice/engine/generate_options.h"
#include "sluice/engine/schedule/generators.h"

namespace sluice {
namespace {

struct Arguments {
  std::string config;
  std::vector<std::string> overrides;
  LaunchFlags launch;
  PlanFlags plan;
  BenchFlags bench;
  KernelBenchFlags kernel_bench;
  DoctorFlags doctor;
  PlanOutput plan_output;
  std::optional<std::string> devices;
  StatusFlags status;
  ExportFlags exporting;
  GenerateFlags generate;
  std::optional<int64_t> shown;
  bool as_ids = false;
  VerifyFlags verify;
  bool serve = false;
};

CLI::Option* AddConfig(CLI::App& command, Arguments& arguments) {
  CLI::Option* config = command.add_option("config", arguments.config, "The job's YAML file");
  command.add_option("overrides", arguments.overrides, "Settings that replace the file's, such as train.steps=20");
  return config;
}

void AddLaunch(CLI::App& command, LaunchFlags& flags) {
  command.add_option("--rank", flags.rank, "This worker's rank, from 0 (default: the launcher's)");
  command.add_option("--world-size", flags.world_size, "The number of workers (default: the launcher's)");
  command.add_option("--coordinator", flags.coordinator, "HOST:PORT of rank 0 (default: $MASTER_ADDR:$MASTER_PORT)");
  command.add_option("--local-rank,--local_rank", flags.local_rank,
                     "This worker's index on its host, which selects its GPU");
}

void AddBench(CLI::App& app, Arguments& arguments) {
  CLI::App& bench = *app.add_subcommand("bench", "Measure this machine or cluster")->require_subcommand(1);
  CLI::App& kernels = *bench.add_subcommand("kernels", "Check and time each fused kernel against its reference");
  KernelBenchFlags& of_kernels = arguments.kernel_bench;
  kernels.add_option("--device", of_kernels.device, "auto, cpu or cuda")->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  kernels
      .add_option("--precision", of_kernels.precision,
                  "The precision to compute in (default: bf16 on a GPU that has it, otherwise fp32)")
      ->transform(CLI::IsMember({"auto", "fp32", "bf16", "fp16"}, CLI::ignore_case));
  kernels.add_option("--tokens", of_kernels.tokens, "Tokens in a microbatch (default: 4096 on a GPU, 256 on the CPU)")
      ->check(CLI::Range(1, 1 << 16));
  kernels.add_flag("--json", of_kernels.json, "Print a line of JSON for each row");

  CLI::App& comm =
      *bench.add_subcommand("comm", "Time the collectives and check their results, on this host or under a launcher");
  BenchFlags& flags = arguments.bench;
  comm.add_option("--ranks", flags.ranks,
                  "Start this many workers on this host (default: one for each GPU, at least 2)")
      ->check(CLI::Range(2, 4096));
  comm.add_option("--device", flags.device, "auto, cpu or cuda")->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  comm.add_option("--sizes", flags.sizes, "The message sizes to time (default: 1KiB,32KiB,1MiB,64MiB)")->delimiter(',');
  comm.add_option("--operations", flags.operations,
                  "The operations to time, such as transfer,all-reduce (default: all)")
      ->delimiter(',');
  comm.add_flag("--pairs", flags.pairs, "Time a transfer between every two ranks, not only the first and the last");
  comm.add_option("--interface", flags.interface, "The network interface, such as eth0");
  comm.add_option("--folder", flags.folder,
                  "A folder that all ranks share, for job.json (default: the working directory)");
  comm.add_flag("--json", flags.json, "Print a line of JSON for each row");
  AddLaunch(comm, arguments.launch);
}

void AddDoctor(CLI::App& app, DoctorFlags& flags) {
  CLI::App& doctor = *app.add_subcommand(
      "doctor", "Check this host's GPUs, links, kernels, gradients and recovery, and print a report for a bug");
  doctor.add_option("--device", flags.device, "auto, cpu or cuda")->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  doctor.add_option("--ranks", flags.ranks, "The number of ranks (default: one for each GPU, or 2 on the CPU)")
      ->check(CLI::Range(1, 64));
}

void AddVerify(CLI::App& app, Arguments& arguments) {
  CLI::App& verify = *app.add_subcommand(
      "verify", "Compare a job's gradients with plain autograd's, on this host or under a launcher");
  AddConfig(verify, arguments)->required();
  verify
      .add_option("--tolerance", arguments.verify.tolerance,
                  "The allowed error, relative to a gradient's largest element (default: 1e-4)")
      ->check(CLI::Range(0.0, 1.0));
  verify.add_option(
      "--folder", arguments.verify.folder,
      "Under a launcher, a folder that all ranks share, for job.json (default: verify in the output folder)");
  AddLaunch(verify, arguments.launch);
}

void AddStatus(CLI::App& app, Arguments& arguments) {
  CLI::App& status = *app.add_subcommand("status", "Show what each rank of a running job is doing");
  CLI::App& stop = *app.add_subcommand("stop", "Make a running job finish its step, save a checkpoint and exit");
  for (CLI::App* command : {&status, &stop}) {
    AddConfig(*command, arguments)
        ->description("The job's YAML file, or its output folder (default: the working directory)");
    command->add_option("--coordinator", arguments.status.coordinator,
                        "HOST:PORT of rank 0; without a YAML file or folder, set $SLUICE_TOKEN to the job's token");
  }
  status.add_flag("--json", arguments.status.json, "Print a line of JSON for each rank");
}

void AddExport(CLI::App& app, ExportFlags& flags) {
  CLI::App& command = *app.add_subcommand("export", "Turn a checkpoint or a LoRA adapter into a Hugging Face folder");
  command
      .add_option(
          "checkpoint", flags.source,
          "A checkpoint's or an adapter's folder, or a job's YAML file or output folder to take its newest checkpoint")
      ->required();
  command
      .add_option("destination,-o,--output", flags.destination, "The new folder to write the model to (-o is optional)")
      ->required()
      ->option_text("FOLDER");
  command
      .add_option("--dtype", flags.dtype, "The dtype of the exported weights (default: the job's model.export_dtype)")
      ->check(CLI::IsMember({"source", "fp32", "bf16", "fp16"}));
  command
      .add_option("--lora", flags.lora,
                  "For a LoRA job, export the adapter alone or merged into the model (default: the job's lora.export, "
                  "and merged for an adapter's folder)")
      ->check(CLI::IsMember({"adapter", "merged"}));
  command.add_option("--base", flags.base, "The adapter's base model (default: the one that the adapter names)");
}

void AddGenerate(CLI::App& app, GenerateFlags& flags) {
  CLI::App& command = *app.add_subcommand("generate", "Generate text from a model, in one process or on a pipeline");
  command.option_defaults()->always_capture_default();
  command
      .add_option("model", flags.model,
                  "A model's or an adapter's folder, a hub name, a job's YAML file or output folder, or a checkpoint")
      ->required();
  command.add_option("-p,--prompt", flags.prompt,
                     "The prompt: a user's message, or for a model without a chat template the text to continue");
  command
      .add_option("text", flags.arguments,
                  "The prompt, unless --prompt gives it, and then any KEY=VALUE of parallel, or for "
                  "model.quantize, train.device, train.precision or train.threads")
      ->default_str("");
  command.add_option("--folder", flags.folder)->group("");
  command.add_option("--prompts", flags.prompts,
                     "A file with a prompt on each line, or records with a prompt or messages");
  command.add_flag("--chat", flags.chat, "Hold a conversation, with a message of the user's on each line of the input");
  command.add_option("-n,--samples", flags.samples, "The number of completions of each prompt")
      ->check(CLI::Range(1, static_cast<int>(GenerateOptions::kMaxSequences)));
  command.add_flag("--json", flags.json,
                   "Print JSON lines with tokens and log-probabilities, as is done for several completions");
  command.add_option("--stop", flags.stops, "A token that ends a completion, by its text; may be repeated")
      ->allow_extra_args(false)
      ->default_str("");
  command.add_option("--system", flags.system, "The system message, for a model with a chat template");
  command.add_flag("--raw", flags.raw, "Continue the prompt as plain text, without the chat template");
  command.add_option("--max-tokens", flags.max_tokens, "The most tokens to generate")->check(CLI::PositiveNumber);
  command
      .add_option("--temperature", flags.temperature, "The sampling temperature; 0 always takes the likeliest token")
      ->check(CLI::Range(0.0, 100.0));
  command
      .add_option("--top-p", flags.top_p, "Sample only from the likeliest tokens whose probabilities add up to this")
      ->check(CLI::Range(0.0, 1.0));
  command.add_option("--top-k", flags.top_k, "Sample only from this many likeliest tokens; 0 means all")
      ->check(CLI::NonNegativeNumber);
  command.add_option("--seed", flags.seed, "The random seed for sampling");
  command.add_option("--tokenizer", flags.tokenizer, "auto uses the model's tokenizer; bytes makes each byte a token")
      ->check(CLI::IsMember({"auto", "bytes"}));
  command.add_option("--device", flags.device, "auto uses a GPU if the host has one, and otherwise the CPU")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
}

void AddTokenize(CLI::App& app, Arguments& arguments) {
  CLI::App& command =
      *app.add_subcommand("tokenize", "Tokenise a job's data before training, and show which tokens are trained on");
  AddConfig(command, arguments)->required();
  command.add_option("--show", arguments.shown, "Print this sample, counted from 1, with the trained tokens marked")
      ->check(CLI::PositiveNumber);
  command.add_flag("--ids", arguments.as_ids,
                   "Print input_ids and labels as JSONL, for the sample of --show or else for all");
}

void AddExamples(CLI::App& app) {
  for (const auto& [name, example] :
       std::map<std::string, std::string>{{"run", "job.yaml parallel.pipeline=2 train.epochs=3"},
                                          {"worker", "job.yaml --rank 1 --world-size 4 --coordinator node0:29500"},
                                          {"verify", "job.yaml parallel.tensor=2"},
                                          {"status", "job.yaml"},
                                          {"stop", "runs/job"},
                                          {"export", "runs/job/checkpoints/step-50 my-model --dtype bf16"},
                                          {"generate", "runs/job \"What is a sluice?\" --temperature 0"},
                                          {"tokenize", "job.yaml --show 1"},
                                          {"bench", "comm --ranks 4"},
                                          {"doctor", "| tee report.txt"},
                                          {"plan", "job.yaml --devices 4xrtx4090"},
                                          {"plan", "--kind zbv --ranks 4 --microbatches 8"},
                                          {"keys", "| less"}}) {
    app.get_subcommand(name)->footer(absl::StrCat("Example: sluice ", name, " ", example));
  }
}

void AddCommands(CLI::App& app, Arguments& arguments) {
  CLI::App& run = *app.add_subcommand("run", "Train, starting a worker for each rank on this host");
  CLI::App& worker = *app.add_subcommand("worker", "Train as one rank of a job");
  for (CLI::App* command : {&run, &worker}) {
    AddConfig(*command, arguments)->required();
    command->add_flag("--serve", arguments.serve,
                      "Let a driver program send the batches over gRPC, instead of running the training loop");
  }
  AddLaunch(worker, arguments.launch);
  AddVerify(app, arguments);
  AddStatus(app, arguments);
  AddExport(app, arguments.exporting);
  AddGenerate(app, arguments.generate);
  AddTokenize(app, arguments);
  app.add_subcommand("keys", "List the keys of a job's YAML file");
  // Launchers that wrap a script put --local-rank straight after the program's name, before the subcommand.
  app.add_option("--local-rank,--local_rank", arguments.launch.local_rank)->group("");
  AddBench(app, arguments);
  AddDoctor(app, arguments.doctor);

  CLI::App& plan =
      *app.add_subcommand("plan", "Show whether a job fits and how it would run, or draw a schedule without a job");
  CLI::Option* config = AddConfig(plan, arguments);
  PlanFlags& flags = arguments.plan;
  for (CLI::Option* option : {
           plan.add_option("--kind", flags.kind, "auto, " + absl::StrJoin(ScheduleNames(), ", ")),
           plan.add_option("--ranks", flags.ranks, "The number of ranks")->check(CLI::Range(1, 4096)),
           plan.add_option("--microbatches", flags.microbatches, "The number of microbatches")
               ->check(CLI::Range(1, 65536)),
           plan.add_option("--chunks", flags.chunks,
                           "Virtual stages per rank for interleaved, and the most that auto may use (default: 2)")
               ->check(CLI::Range(1, 1024)),
           plan.add_option("--costs", flags.costs,
                           "F,I,W,COMM: the times of a forward pass, input gradient, weight gradient and "
                           "transfer, per rank and microbatch (default: 1,1,1,0)")
               ->delimiter(','),
           plan.add_option("--max-outstanding", flags.max_outstanding,
                           "The most microbatches that may be in flight at a stage"),
           plan.add_option("--memory", flags.memory,
                           "The activation memory that a rank may use, counted in microbatches")
               ->check(CLI::PositiveNumber),
           plan.add_option("--held-until-w", flags.held_until_w,
                           "The fraction of a microbatch's activations that is kept from its input gradient (I) "
                           "to its weight gradient (W) (default: 1)")
               ->check(CLI::Range(0.0, 100.0)),
       }) {
    option->excludes(config)->group("Without a config");
  }
  plan.add_option("--svg", arguments.plan_output.svg, "Also write the timeline to this file, as an SVG picture");
  CLI::Option* csv = plan.add_flag("--csv", arguments.plan_output.csv,
                                   "Print only the schedule, in PyTorch's compute-only CSV format");
  plan.add_flag("--json", arguments.plan_output.json, "Print only the job's plan, as JSON")
      ->needs(config)
      ->excludes(csv);
  plan.add_option("--devices", arguments.devices,
                  "Plan for GPUs that need not be here, such as 4xrtx4090, 2xrtx3090,rtx4090 or a YAML file")
      ->needs(config);
}

absl::Status Dispatch(const CLI::App& given, const Arguments& arguments) {
  const std::string& command = given.get_name();
  if (command == "bench" && given.got_subcommand("kernels")) return BenchKernels(arguments.kernel_bench);
  if (command == "bench") return BenchComm(arguments.bench, arguments.launch);
  if (command == "run" && arguments.serve)
    return RunLocally({"worker", "--serve"}, arguments.config, arguments.overrides, JobSpec::Purpose::kServe);
  if (command == "run") return RunLocally({"worker"}, arguments.config, arguments.overrides, JobSpec::Purpose::kTrain);
  if (command == "verify") return VerifyJob(arguments.config, arguments.overrides, arguments.verify, arguments.launch);
  if (command == "status") return ShowStatus(arguments.config, arguments.overrides, arguments.status);
  if (command == "stop") return StopJob(arguments.config, arguments.overrides, arguments.status);
  if (command == "doctor") return RunDoctor(arguments.doctor);
  if (command == "generate") return Generate(arguments.generate);
  if (command == "keys") {
    std::cout << ConfigReference();
    return absl::OkStatus();
  }
  if (command == "export") return ExportCheckpoint(arguments.exporting);
  if (command == "plan" && arguments.config.empty()) {
    if (arguments.plan.ranks == 0 || arguments.plan.microbatches == 0)
      return BadInput("plan needs a config file, or --ranks and --microbatches");
    return PlanSchedule(arguments.plan, arguments.plan_output);
  }
  SLUICE_ASSIGN_OR_RETURN(LoadedConfig config, LoadConfig(arguments.config, arguments.overrides));
  if (command == "tokenize") return Tokenize(std::move(config), arguments.shown, arguments.as_ids);
  return command == "plan" ? PlanJob(config, arguments.devices, arguments.plan_output)
                           : RunWorker(std::move(config), arguments.launch, arguments.serve);
}

// `bazel run` starts a program inside its output tree, but the user's paths start where they typed the command.
absl::Status ReturnToUsersFolder() {
  constexpr char kVariable[] = "BUILD_WORKING_DIRECTORY";
  const char* folder = std::getenv(kVariable);
  if (folder != nullptr && chdir(folder) != 0) return absl::ErrnoToStatus(errno, folder);
  unsetenv(kVariable);
  return absl::OkStatus();
}

}  // namespace

int Main(int argc, char** argv) {
  // Silence the libraries' logs, or gRPC would log its own account of a failure beside Sluice's message.
  absl::InitializeLog();
  absl::SetStderrThreshold(std::getenv("GRPC_VERBOSITY") == nullptr ? absl::LogSeverity::kFatal
                                                                    : absl::LogSeverity::kInfo);

  CLI::App app("Sluice trains models with pipeline, data and tensor parallelism.", "sluice");
  app.set_version_flag("--version", kVersion);
  app.footer("Example: sluice run examples/tiny_gpt.yaml schedule.kind=interleaved train.steps=20");
  app.require_subcommand(1);
  Arguments arguments;
  AddCommands(app, arguments);
  AddExamples(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    if (!app.get_subcommands().empty())
      return Conclude(BadInput(error.what(), "; see sluice ", app.get_subcommands()[0]->get_name(), " --help"));
    std::vector<std::string> names;
    for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
    return Conclude(argc > 1 ? BadInput("unknown command \"", argv[1], "\"; ", Suggest(argv[1], names))
                             : BadInput("give a command; ", Suggest("", names)));
  }
  StartOpenMp();
  const absl::Status ready = ReturnToUsersFolder();
  return Conclude(ready.ok() ? Dispatch(*app.get_subcommands()[0], arguments) : ready);
}

}  // namespace sluice
