#include "sluice/models/hf/files.h"

#include "sluice/base/file.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"

namespace sluice {

absl::StatusOr<std::set<std::string>> ShardNames(const std::filesystem::path& index) {
  SLUICE_ASSIGN_OR_RETURN(Json json, ReadJsonObject(index));
  if (!json["weight_map"].is_object()) return BadInput(index.string(), ": has no weight_map");
  std::set<std::string> names;
  for (const Json& name : json["weight_map"]) {
    if (!name.is_string() || !IsPlainName(name.get<std::string>())) {
      return BadInput(index.string(), ": ", name.dump(), " is not the name of a file in its folder");
    }
    names.insert(name);
  }
  return names;
}

}  // namespace sluice
