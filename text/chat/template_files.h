// Reads a model's chat templates from the places where `transformers` looks for them.

#ifndef SLUICE_TEXT_CHAT_TEMPLATE_FILES_H_
#define SLUICE_TEXT_CHAT_TEMPLATE_FILES_H_

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

inline constexpr char kTemplateFile[] = "chat_template.jinja";
inline constexpr char kMoreTemplatesFolder[] = "additional_chat_templates";
// The name of the template that is used unless a chat has tools and there is one called "tool_use".
inline constexpr char kDefaultTemplate[] = "default";

struct TemplateSource {
  std::string text;
  // The file, for messages.
  std::string origin;
};
using TemplateSources = std::map<std::string, TemplateSource>;

// Returns the templates of the model folder `folder` by name, or only that in the file `replacement` if it is not
// empty. Either path may be empty. A template that is not text or is larger than 1 MiB is bad input.
absl::StatusOr<TemplateSources> ReadTemplates(const std::filesystem::path& folder,
                                              const std::filesystem::path& replacement);

// Returns the paths in `folder` that ReadTemplates() may read.
std::vector<std::filesystem::path> TemplateFilesIn(const std::filesystem::path& folder);

}  // namespace sluice

#endif  // SLUICE_TEXT_CHAT_TEMPLATE_FILES_H_
