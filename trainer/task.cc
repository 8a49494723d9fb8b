#include "sluice/trainer/task.h"

#include <utility>

namespace sluice {

std::map<std::string, TaskFactory>& internal::RegisteredModels() {
  static auto* const kModels = new std::map<std::string, TaskFactory>;
  return *kModels;
}

void RegisterModel(std::string name, TaskFactory make) {
  internal::RegisteredModels()[std::move(name)] = std::move(make);
}

}  // namespace sluice
