#include "sluice/config/config_reference.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "sluice/config/config_value.h"
#include "sluice/proto/config.pb.h"

namespace sluice {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

std::string Row(const Message& section, const FieldDescriptor* field) {
  const auto& options = field->options();
  const std::string& choices = options.GetExtension(proto::rule).choices();
  return absl::StrCat(
      "| `", field->name(), "` | ",
      field->has_default_value() ? "`" + FormatConfigValue(section, field) + "`" : options.GetExtension(proto::unset),
      " | ", choices.empty() ? "" : "One of `" + absl::StrReplaceAll(choices, {{" ", "`, `"}}) + "`. ",
      options.GetExtension(proto::help), " |\n");
}

}  // namespace

std::string ConfigReference() {
  const proto::Config root;
  std::string text;
  for (int i = 0; i < proto::Config::descriptor()->field_count(); ++i) {
    const FieldDescriptor* field = proto::Config::descriptor()->field(i);
    const google::protobuf::Descriptor* type = field->message_type();
    absl::StrAppend(&text, i == 0 ? "" : "\n", "### ", field->name(),
                    "\n\n| Key | Default | Meaning |\n|---|---|---|\n");
    if (type == nullptr) text += Row(root, field);
    for (int j = 0; type != nullptr && j < type->field_count(); ++j)
      text += Row(proto::Config::GetReflection()->GetMessage(root, field), type->field(j));
  }
  return text;
}

}  // namespace sluice
