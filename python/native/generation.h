// Converts the arguments and results of generation, for both a pipeline and a driver.

#ifndef SLUICE_PYTHON_NATIVE_GENERATION_H_
#define SLUICE_PYTHON_NATIVE_GENERATION_H_

#include <vector>

#include "sluice/engine/generate_options.h"
#include "sluice/python/native/calls.h"

namespace sluice::python {

struct GenerateCall {
  // Reads a `Request` of sluice/generation.py.
  explicit GenerateCall(const py::object& request);

  std::vector<Prompt> prompts;
  GenerateOptions options;
};

// Returns a list with a tuple for each completion: its tokens, their log-probabilities and whether it has stopped.
py::list ToList(const std::vector<Completion>& completions);

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_GENERATION_H_
