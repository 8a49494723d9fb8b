#include "sluice/text/jinja/budget.h"

#include <stdexcept>

namespace sluice::jinja {
namespace {

thread_local int64_t steps_left = INT64_MAX;
thread_local int64_t bytes_held = 0;
thread_local int64_t most_bytes = INT64_MAX;

}  // namespace

void Refuse(const std::string& message) { throw std::runtime_error(message); }

Budget::Budget(int64_t steps, int64_t bytes) {
  steps_left = steps;
  most_bytes = bytes_held + bytes;
}

Budget::~Budget() { steps_left = most_bytes = INT64_MAX; }

void Spend(int64_t steps) {
  steps_left -= steps;
  if (steps_left < 0) Refuse("it takes more steps than a template may");
}

Charge::~Charge() { bytes_held -= static_cast<int64_t>(bytes_); }

void Charge::Add(size_t bytes) {
  if (bytes_held + static_cast<int64_t>(bytes) > most_bytes) Refuse("it takes more memory than a template may");
  bytes_held += static_cast<int64_t>(bytes);
  bytes_ += bytes;
}

}  // namespace sluice::jinja
