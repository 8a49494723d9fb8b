#include "sluice/python/native/generation.h"

#include <optional>

namespace sluice::python {
namespace {

template <typename T>
void Read(py::handle object, const char* name, T& value) {
  value = object.attr(name).cast<T>();
}

}  // namespace

GenerateCall::GenerateCall(const py::object& request) {
  for (const py::handle given : request.attr("prompts")) {
    Prompt& prompt = prompts.emplace_back();
    Read(given, "tokens", prompt.tokens);
    Read(given, "samples", prompt.samples);
    Read(given, "seed", prompt.seed);
    Read(given, "max_tokens", prompt.max_tokens);
  }
  Read(request, "max_tokens", options.max_tokens);
  Read(request, "temperature", options.temperature);
  Read(request, "top_k", options.top_k);
  Read(request, "top_p", options.top_p);
  Read(request, "stop_tokens", options.stop_tokens);
  Read(request, "seed", options.seed);
  Read(request, "adapters", options.adapters);
  Read(request, "max_running", options.max_running);
  Read(request, "cache_bytes", options.cache_bytes);
}

py::list ToList(const std::vector<Completion>& completions) {
  py::list all;
  for (const Completion& each : completions)
    all.append(py::make_tuple(each.tokens, each.log_probabilities, each.stopped));
  return all;
}

}  // namespace sluice::python
