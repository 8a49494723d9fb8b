#include "sluice/text/chat/template_files.h"

#include <algorithm>
#include <system_error>

#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

absl::Status AddFile(const std::string& name, const fs::path& path, TemplateSources& sources) {
  TemplateSource& source = sources[name] = {.origin = path};
  return ForEachBlock(path, [&](std::string_view block, int64_t) {
    source.text += block;
    return source.text.size() > (1 << 20) ? BadInput(path.string(), ": too large for a template") : absl::OkStatus();
  });
}

// The chat_template of a JSON file is a string or a list of named templates.
absl::Status AddListed(const fs::path& path, TemplateSources& sources) {
  SLUICE_ASSIGN_OR_RETURN(Json config, ReadJsonObject(path));
  Json& given = config["chat_template"];
  if (given.is_string()) given = Json::array({{{"name", kDefaultTemplate}, {"template", given}}});
  for (Json& each : given) {
    if (each.is_object() && each["name"].is_string() && each["template"].is_string())
      sources[each["name"]] = {each["template"], path};
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<fs::path> TemplateFilesIn(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder / kMoreTemplatesFolder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == ".jinja") files.push_back(*entry);
  }
  std::ranges::sort(files);
  files.insert(files.end(), {folder / kTemplateFile, folder / "tokenizer_config.json", folder / "chat_template.json"});
  return files;
}

absl::StatusOr<TemplateSources> ReadTemplates(const fs::path& folder, const fs::path& replacement) {
  TemplateSources sources;
  if (!replacement.empty()) SLUICE_RETURN_IF_ERROR(AddFile(kDefaultTemplate, replacement, sources));
  if (!replacement.empty() || folder.empty()) return sources;
  for (const fs::path& file : TemplateFilesIn(folder)) {
    if (std::error_code ignored; !exists(file, ignored)) continue;
    if (file.extension() == ".jinja") {
      SLUICE_RETURN_IF_ERROR(AddFile(file == folder / kTemplateFile ? kDefaultTemplate : file.stem(), file, sources));
    } else if (sources.empty()) {
      SLUICE_RETURN_IF_ERROR(AddListed(file, sources));
    }
  }
  return sources;
}

}  // namespace sluice
