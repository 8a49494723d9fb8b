#include "sluice/engine/generation/generator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ATen/ops/tensor.h"
#include "absl/cleanup/cleanup.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/engine/start_up.h"
#include "sluice/rpc/agree.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/memory_tracker.h"

namespace sluice {
namespace {

// Returns what this rank could still allocate, within its memory limit.
double SpareBytes(const MeshGroups& groups, const Plan& plan, int ranks_on_host) {
  const at::Device device = groups.world->device();
  const auto used = static_cast<double>(device.is_cpu() ? ResidentBytes() : AllocatedBytes(device));
  const double spare = device.is_cpu() ? HostShare(ranks_on_host) : static_cast<double>(ObtainableBytes(device)) - used;
  return plan.memory_limits.empty() ? spare : std::min(spare, plan.memory_limits[groups.pipeline->rank()] - used);
}

// Returns a bound on the memory of one pass, besides the cache.
double PassBytes(const GenerationRequest& request, int64_t running, int lanes) {
  int64_t sequences = 0;
  int64_t prefilled = 0;
  int64_t longest = 0;
  for (const Prompt& prompt : request.prompts) {
    sequences += prompt.samples;
    prefilled += std::ssize(prompt.tokens);
    longest = std::max(longest, std::ssize(prompt.tokens));
  }
  const int64_t decoded = (std::min(sequences, running) + lanes - 1) / lanes;
  const int64_t tokens = std::min(prefilled, kPrefillTokens + longest) + decoded;
  // The logits, their softmax and its masked copy, and for top-p their sorted values, indices and running sums.
  const int64_t per_logit = request.options.top_p < 1 ? 48 : 20;
  return static_cast<double>(tokens * request.limits.activations * int64_t{sizeof(float)} +
                             decoded * request.limits.vocabulary_size * per_logit);
}

// The numbers of running sequences to choose from. Fewer need less memory for their logits.
std::vector<int64_t> Concurrencies(const GenerateOptions& options) {
  std::vector<int64_t> all;
  for (int64_t count = std::min(options.max_running, GenerateOptions::kMaxSequences); count > 0; count /= 2)
    all.push_back(count);
  return all;
}

// Returns the pages that the largest sequence needs by itself.
int64_t LargestSequence(const GenerationRequest& request) {
  int64_t largest = 0;
  for (const Prompt& prompt : request.prompts)
    largest = std::max(largest, GenerationRequest::SharedPages(prompt) + request.OwnPages(prompt));
  return largest;
}

Value Pack(const std::vector<Completion>& completions) {
  std::vector<int32_t> lengths;
  std::vector<int32_t> tokens;
  std::vector<float> log_probabilities;
  for (const Completion& each : completions) {
    lengths.push_back(static_cast<int32_t>(each.tokens.size()));
    tokens.insert(tokens.end(), each.tokens.begin(), each.tokens.end());
    log_probabilities.insert(log_probabilities.end(), each.log_probabilities.begin(), each.log_probabilities.end());
  }
  return c10::ivalue::Tuple::create(at::tensor(lengths), at::tensor(tokens), at::tensor(log_probabilities));
}

void Unpack(const Value& value, const GenerateOptions& options, std::vector<Completion>& completions) {
  const std::vector<at::Tensor> parts = TensorsOf(value);
  const auto* tokens = parts[1].const_data_ptr<int32_t>();
  const auto* log_probabilities = parts[2].const_data_ptr<float>();
  for (const int32_t length : std::span(parts[0].const_data_ptr<int32_t>(), parts[0].numel())) {
    completions.push_back({{tokens, tokens + length},
                           {log_probabilities, log_probabilities + length},
                           std::ranges::count(options.stop_tokens, tokens[length - 1]) > 0});
    tokens += length;
    log_probabilities += length;
  }
}

}  // namespace

absl::StatusOr<absl::StatusOr<std::vector<Completion>>> Generator::Run(std::span<const Prompt> prompts,
                                                                       const GenerateOptions& given) {
  using Outcome = absl::StatusOr<std::vector<Completion>>;
  const auto refuse = [](const absl::Status& reason) { return absl::StatusOr<Outcome>(std::in_place, reason); };
  Communicator& world = groups_.world->communicator();
  const absl::Cleanup release = [&] {
    Resize(0);
    for (const Parameter& parameter : local_.parameters) parameter.rounded.reset();
  };
  // One token through the model shows what a page takes on each rank. It also makes any 16-bit copies of fp32 weights,
  // which then count as used memory.
  const Prompt probe{.tokens = {0}, .max_tokens = 1};
  for (const auto& [index, stage] : local_.stages) caches_[index].Resize(2);
  SLUICE_RETURN_IF_ERROR(RunRing({{&probe, 1}, {}, limits_}, {0, 1}, 2).status());

  GenerateOptions options = given;
  const GenerationRequest request{prompts, options, limits_};
  const absl::Status valid = request.Check();
  const std::vector<int64_t> concurrencies = valid.ok() ? Concurrencies(options) : std::vector<int64_t>();
  std::vector<int64_t> rooms = RoomFor(request, concurrencies);
  const auto fingerprint = static_cast<int64_t>(request.Fingerprint());
  SLUICE_ASSIGN_OR_RETURN(
      const std::vector<Value> all,
      AllGatherValues(world, "the other ranks' prompts", c10::ivalue::Tuple::create(fingerprint, rooms)));
  for (const Value& other : all) {
    const auto& items = other.toTupleRef().elements();
    if (items[0].toInt() != fingerprint)
      return refuse(BadInput("all ranks must generate from the same prompts and options"));
    std::ranges::transform(rooms, items[1].toIntVector(), rooms.begin(), std::ranges::min);
  }
  if (!valid.ok()) return refuse(valid);
  // Take the concurrency that lets the most sequences run.
  const int64_t largest = LargestSequence(request);
  const auto running = [&](size_t i) { return std::min(concurrencies[i], (rooms[i] - 1) / largest); };
  size_t best = rooms.size() - 1;
  for (size_t i = best; i-- > 0;) best = running(i) >= std::max<int64_t>(1, running(best)) ? i : best;
  options.max_running = concurrencies[best];
  const int64_t room = rooms[best];
  const Range share = EvenPart(std::ssize(prompts), groups_.data->size(), groups_.data->rank());
  const absl::StatusOr<int64_t> pages = ChoosePages(request, share, room);
  if (!pages.ok()) return refuse(pages.status());
  const absl::Status allocated = AllReduceStatus(world.session(), CatchExceptions([&] {
                                                   Resize(*pages);
                                                   return absl::OkStatus();
                                                 }));
  SLUICE_RETURN_IF_ERROR(world.session().status());
  if (!allocated.ok())
    return refuse(BadInput("the key-value cache does not fit, so lower cache_bytes: ", allocated.message()));

  SLUICE_ASSIGN_OR_RETURN(std::vector<Completion> completions, RunRing(request, share, *pages));
  if (!local_.stages.contains(0) || groups_.tensor->rank() != 0) completions.clear();
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> results,
                          AllGatherValues(world, "the generated sequences", Pack(completions)));
  completions.clear();
  for (const Value& result : results) Unpack(result, options, completions);
  for (const Completion& each : completions) {
    if (std::ranges::any_of(each.log_probabilities, [](float number) { return std::isnan(number); }))
      return refuse(
          BadInput("the model's logits are not finite; its weights have diverged, or overflow in this precision"));
  }
  return absl::StatusOr<Outcome>(std::in_place, std::move(completions));
}

absl::StatusOr<std::vector<Completion>> Generator::RunRing(const GenerationRequest& request, Range own, int64_t pages) {
  SequenceScheduler scheduler(request, own, pages, groups_.pipeline->size());
  SLUICE_RETURN_IF_ERROR(
      (GenerationRing{groups_, plan_.layout, local_.stages, caches_}.Run(scheduler, request.options)));
  return scheduler.TakeCompletions();
}

std::vector<int64_t> Generator::RoomFor(const GenerationRequest& request,
                                        std::span<const int64_t> concurrencies) const {
  // The margin is for the allocator's rounding and fragmentation.
  const double spare = 0.9 * SpareBytes(groups_, plan_, ranks_on_host_);
  const auto most = static_cast<double>(request.options.cache_bytes.value_or(INT64_MAX / 2));
  int64_t page = 0;
  for (const auto& [index, cache] : caches_) page += cache.BytesPerPage();
  std::vector<int64_t> rooms;
  for (const int64_t running : concurrencies) {
    const double bytes = std::clamp(spare - PassBytes(request, running, groups_.pipeline->size()), 0.0, most);
    rooms.push_back(static_cast<int64_t>(bytes) / std::max<int64_t>(1, page));
  }
  return rooms;
}

absl::StatusOr<int64_t> Generator::ChoosePages(const GenerationRequest& request, Range own, int64_t room) const {
  int64_t together = 0;
  for (int64_t index = 0; index < std::ssize(request.prompts); ++index) {
    const Prompt& prompt = request.prompts[index];
    const int64_t alone = GenerationRequest::SharedPages(prompt) + request.OwnPages(prompt);
    if (alone >= room) {
      return BadInput("a prompt of ", prompt.tokens.size(), " tokens with up to ", request.MaxTokens(prompt),
                      " new ones needs ", alone * kPageTokens,
                      " slots of the key-value cache, but there is memory for ",
                      std::max<int64_t>(0, room - 1) * kPageTokens, "; lower max_tokens",
                      request.options.cache_bytes ? ", or raise cache_bytes" : ", or use more ranks");
    }
    if (index < own.start || index >= own.end) continue;
    together += alone + (prompt.samples - 1) * request.OwnPages(prompt);
  }
  return std::min(room, 1 + std::min(together, LargestSequence(request) * request.options.max_running));
}

void Generator::Resize(int64_t pages) {
  for (auto& [index, cache] : caches_) cache.Resize(pages);
}

}  // namespace sluice
