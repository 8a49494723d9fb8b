#include "sluice/data/examples/messages.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "sluice/base/ordered_json.h"
#include "sluice/base/status.h"
#include "sluice/text/chat/spellings.h"

namespace sluice {
namespace {

using enum Field;

std::string RoleNamed(const std::string& given) {
  const std::string name = Folded(given);
  if (name == "human" || name == "user") return "user";
  if (name == "gpt" || name == "chatgpt" || name == "bot" || name == "model" || name == "assistant") return "assistant";
  if (name == "observation" || name == "function" || name == "function_response" || name == "tool") return "tool";
  return name == "system" || name == "function_call" ? name : given;
}

// Removes the keys whose values are null: from every object if `everywhere` is set, and otherwise only from the
// "properties" of a JSON schema, where null has no meaning.
void RemoveNulls(OrderedJson& json, bool everywhere) {
  if (json.is_array()) {
    for (OrderedJson& item : json) RemoveNulls(item, everywhere);
  }
  if (!json.is_object()) return;
  OrderedJson::object_t kept;
  for (auto& [key, value] : json.get_ref<OrderedJson::object_t&>()) {
    const bool is_schema =
        key == "properties" && value.is_object() && std::ranges::any_of(value, &OrderedJson::is_null);
    RemoveNulls(value, everywhere || is_schema);
    if (!everywhere || !value.is_null()) kept.emplace_back(key, std::move(value));
  }
  json = std::move(kept);
}

// Reads a string as JSON, and leaves anything else, or a string that is not JSON, as it is.
OrderedJson Unpacked(OrderedJson value) {
  return value.is_string() ? ParseOrderedJson(value.get_ref<const std::string&>()).value_or(value) : std::move(value);
}

std::optional<bool> FlagOf(const OrderedJson& value) {
  if (value == true || value == 1) return true;
  return value == false || value == 0 ? std::optional(false) : std::nullopt;
}

class Reader {
 public:
  Reader(Fields& fields, const MessageKeys& keys, bool padded, Findings& findings)
      : fields_(fields), keys_(keys), padded_(padded), findings_(findings) {}

  absl::StatusOr<Conversation> Read(ChatShape shape) {
    if (shape == ChatShape::kMessages) {
      SLUICE_ASSIGN_OR_RETURN(OrderedJson messages, fields_.TakeStructure(kMessages));
      SLUICE_RETURN_IF_ERROR(AddAll(std::move(messages), kMessages));
    } else if (shape == ChatShape::kPromptAndCompletion) {
      SLUICE_RETURN_IF_ERROR(AddSide(kPrompt, "user"));
      result_.prompt_size = result_.masked.size();
      SLUICE_RETURN_IF_ERROR(AddSide(kCompletion, "assistant"));
    } else {
      SLUICE_RETURN_IF_ERROR(AddAlpaca());
    }
    AddSystem();
    SLUICE_RETURN_IF_ERROR(ReadTools());
    SLUICE_RETURN_IF_ERROR(ReadVariables());
    for (OrderedJson& message : result_.chat.messages) {
      if (padded_) RemoveNulls(message, /*everywhere=*/true);
    }
    return std::move(result_);
  }

 private:
  void Add(const char* role, OrderedJson content) {
    result_.chat.messages.push_back({{"role", role}, {"content", std::move(content)}});
    result_.masked.push_back(false);
  }

  absl::Status AddSide(Field field, const char* role) {
    if (!fields_[field].is_string()) return AddAll(fields_.Take(field), field);
    Add(role, fields_.Take(field));
    return absl::OkStatus();
  }

  absl::Status AddAlpaca() {
    SLUICE_ASSIGN_OR_RETURN(const OrderedJson history, fields_.TakeStructure(kHistory));
    for (const OrderedJson& pair : history) {
      if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string())
        return BadInput(fields_.NameOf(kHistory), " must be a list of pairs of a question and an answer");
      Add("user", pair[0]);
      Add("assistant", pair[1]);
    }
    std::string question;
    for (const Field field : {kInstruction, kInput}) {
      if (!fields_.Has(field)) continue;
      if (!fields_[field].is_string()) return BadInput(fields_.NameOf(field), " must be text");
      absl::StrAppend(&question, question.empty() ? "" : "\n\n", fields_.Take(field).get<std::string>());
    }
    Add("user", question);
    Add("assistant", fields_.Take(kOutput));
    return absl::OkStatus();
  }

  absl::Status AddAll(OrderedJson messages, Field field) {
    // The `datasets` library may store a list of objects as an object of lists.
    if (messages.is_object() && !messages.empty() && std::ranges::all_of(messages, &OrderedJson::is_array)) {
      OrderedJson rows = OrderedJson::array();
      for (const auto& [key, column] : messages.items()) {
        for (size_t i = 0; i < column.size(); ++i) rows[i][key] = column[i];
      }
      messages = std::move(rows);
    }
    if (!messages.is_array() || (messages.empty() && field == kMessages))
      return BadInput(fields_.NameOf(field), " must be a list of at least one message");
    for (OrderedJson& message : messages)
      SLUICE_RETURN_IF_ERROR(
          WithContext(AddMessage(std::move(message)), absl::StrCat("message ", result_.masked.size())));
    return absl::OkStatus();
  }

  absl::Status AddMessage(OrderedJson given) {
    result_.masked.push_back(false);
    if (!given.is_object()) return BadInput("expected an object with a role and a content");
    if (given.size() > 256) return BadInput("has more than the limit of 256 keys");
    OrderedJson message = {{"role", nullptr}, {"content", ""}};
    bool has_content = false;
    bool trained = false;
    for (auto& [key, value] : given.get_ref<OrderedJson::object_t&>()) {
      const std::string name = Folded(key);
      const bool is_role = keys_.role.empty() ? name == "role" || (name == "from" && At(given, "role").is_null() &&
                                                                   message["role"].is_null())
                                              : name == keys_.role;
      const bool is_content = keys_.content.empty() ? name == "content" || name == "value" : name == keys_.content;
      result_.is_plain = result_.is_plain && (key == "role" || key == "content") && value.is_string();
      padded_ = padded_ || (value.is_null() && !is_content);
      has_content = has_content || is_content;
      if (value.is_null() || std::ranges::count(keys_.ignored, name) > 0 || (value.is_array() && value.empty()))
        continue;
      if (is_role || (is_content && IsEmptyString(message["content"]))) {
        message[is_role ? "role" : "content"] = std::move(value);
      } else if (!ReadFlag(name, value, trained)) {
        message[key] = std::move(value);
      }
    }
    if (!message["role"].is_string())
      return BadInput("needs a role; if its key has another name, give that in data.columns.role");
    message["role"] = RoleNamed(message["role"]);
    SLUICE_RETURN_IF_ERROR(ReadCalls(message));
    if (!has_content && !message.contains("tool_calls"))
      return BadInput("needs a content; if its key has another name, give that in data.columns.content");
    if (trained && message["role"] != "assistant")
      findings_.faults.emplace_back(
          "a message that is not the assistant's is marked to be trained on, by its weight or train; to train on all "
          "roles, set data.train_on to all");
    SLUICE_RETURN_IF_ERROR(ReadContent(message));
    result_.chat.messages.push_back(std::move(message));
    return absl::OkStatus();
  }

  // Returns whether a message's key says how the message is trained on.
  bool ReadFlag(const std::string& name, const OrderedJson& value, bool& trained) {
    const bool inverted = name == "masked";
    if (inverted || name == "weight" || name == "train" || name == "training" || name == "loss" ||
        name == "loss_mask" || name == "step_loss_mask") {
      const std::optional<bool> flag = FlagOf(value);
      if (!flag)
        findings_.faults.push_back(CannotUse(name, "a message is either trained on or not, so it must be 0 or 1"));
      if (flag == inverted) result_.masked.back() = true;
      trained = trained || flag == !inverted;
      return true;
    }
    const bool refused = name.starts_with("train_") || name.starts_with("loss_") || name == "mask" || name == "label" ||
                         name == "weights" || name == "eot";
    if (refused && !(name == "eot" && value == true))
      findings_.faults.push_back(CannotUse(name, "only a whole message can be left out of the loss, by a weight of 0"));
    return refused;
  }

  static absl::Status ReadCalls(OrderedJson& message) {
    // ShareGPT gives a call as a message of its own, and OpenAI's first format as a single function_call.
    if (const bool by_role = message["role"] == "function_call"; by_role || message.contains("function_call")) {
      OrderedJson functions = Unpacked(by_role ? std::exchange(message["content"], "") : message["function_call"]);
      message.erase("function_call");
      message["role"] = "assistant";
      message["tool_calls"] = OrderedJson::array();
      for (OrderedJson& function : functions.is_array() ? functions : functions = OrderedJson::array({functions}))
        message["tool_calls"].push_back({{"type", "function"}, {"function", std::move(function)}});
    }
    if (!message.contains("tool_calls")) return absl::OkStatus();
    OrderedJson& calls = message["tool_calls"] = Unpacked(message["tool_calls"]);
    if (calls.empty() || IsEmptyString(calls)) {
      message.erase("tool_calls");
      return absl::OkStatus();
    }
    const auto is_call = [](const OrderedJson& call) {
      return At(At(call, "function"), "name").is_string() || At(call, "name").is_string();
    };
    if (!calls.is_array() || !std::ranges::all_of(calls, is_call))
      return BadInput("its tool calls must be a list of objects, each with a function's name and arguments");
    return absl::OkStatus();
  }

  absl::Status ReadContent(OrderedJson& message) {
    OrderedJson& content = message["content"];
    if (content.is_string()) return absl::OkStatus();
    const auto is_part = [](const OrderedJson& part) { return part.is_string() || At(part, "type").is_string(); };
    const bool has_parts = content.is_array() && std::ranges::all_of(content, is_part);
    // A tool's result may be any JSON.
    if (message["role"] == "tool" && !(has_parts && content[0].contains("text"))) return absl::OkStatus();
    if (!has_parts) return BadInput("needs a content that is text, or a list of parts");
    for (OrderedJson& part : content) {
      if (part.is_string()) part = {{"type", "text"}, {"text", part}};
      RemoveNulls(part, /*everywhere=*/true);
      const std::string type = part["type"];
      if (type == "input_text" || type == "output_text") part["type"] = "text";
      if (part["type"] == "text" ? !At(part, "text").is_string()
                                 : type != "thinking" && type != "reasoning" && type != "refusal")
        return BadInput("has a content part of the type ", type.substr(0, 60),
                        " with no text, and the model reads only text");
      for (const char* key : {"weight", "train", "training", "loss"}) {
        if (part.contains(key) && FlagOf(part[key]) != (message["role"] == "assistant"))
          findings_.faults.push_back(absl::StrCat(
              "cannot use the ", key, " of a content part: only a whole message can be left out of the loss"));
        part.erase(key);
      }
    }
    return absl::OkStatus();
  }

  void AddSystem() {
    if (!fields_.Has(kSystem)) return;
    result_.is_plain = false;
    OrderedJson& messages = result_.chat.messages;
    const OrderedJson system = fields_.Take(kSystem);
    const bool has_own = !messages.empty() && messages[0]["role"] == "system";
    if (has_own && messages[0]["content"] == system) return;
    if (has_own || !system.is_string())
      return findings_.faults.push_back(
          CannotUse(fields_.NameOf(kSystem), has_own ? "the messages have another system message" : "it is not text"));
    messages.insert(messages.begin(), OrderedJson{{"role", "system"}, {"content", system}});
    result_.masked.insert(result_.masked.begin(), false);
    result_.prompt_size += result_.prompt_size > 0 ? 1 : 0;
  }

  absl::Status ReadTools() {
    for (const Field field : {kTools, kFunctions}) {
      result_.is_plain = result_.is_plain && !fields_.Has(field);
      SLUICE_ASSIGN_OR_RETURN(OrderedJson given, fields_.TakeStructure(field));
      if (given.is_object() && !given.empty()) given = OrderedJson::array({given});
      for (OrderedJson& each : given) {
        OrderedJson tool = Unpacked(std::move(each));
        if (!tool.is_object()) return BadInput(fields_.NameOf(field), " must be a list of objects");
        RemoveNulls(tool, padded_);
        result_.chat.tools.push_back(
            field == kTools ? std::move(tool) : OrderedJson{{"type", "function"}, {"function", std::move(tool)}});
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadVariables() {
    SLUICE_ASSIGN_OR_RETURN(OrderedJson variables, fields_.TakeStructure(kTemplateArguments));
    if (!variables.is_object() && !variables.is_null())
      return BadInput(fields_.NameOf(kTemplateArguments), " must be an object");
    if (fields_.Has(kDocuments)) variables["documents"] = Unpacked(fields_.Take(kDocuments));
    if (fields_.Has(kEnableThinking))
      variables["enable_thinking"] = Unpacked(
          fields_[kEnableThinking].is_string() ? OrderedJson(Folded(fields_.Take(kEnableThinking).get<std::string>()))
                                               : fields_.Take(kEnableThinking));
    if (fields_.Has(kReasoningEffort)) variables["reasoning_effort"] = fields_.Take(kReasoningEffort);
    OrderedJson::object_t given;
    for (const auto& [name, value] : variables.items()) {
      if (!value.is_null()) given.emplace_back(name, std::move(value));
    }
    variables = std::move(given);
    if (padded_) RemoveNulls(variables, /*everywhere=*/true);
    if (variables.empty()) return absl::OkStatus();
    if (variables.contains("tools") && result_.chat.tools.empty()) {
      result_.chat.tools = variables["tools"];
      variables.erase("tools");
    }
    for (const char* name : {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}) {
      if (!At(variables, name).is_null() && variables[name] != false)
        findings_.faults.push_back(absl::StrCat("cannot use ", name, " within ", fields_.NameOf(kTemplateArguments)));
      variables.erase(name);
    }
    result_.is_plain = false;
    result_.chat.variables = std::move(variables);
    return absl::OkStatus();
  }

  Fields& fields_;
  const MessageKeys& keys_;
  bool padded_;
  Findings& findings_;
  Conversation result_;
};

}  // namespace

absl::StatusOr<Conversation> ReadConversation(Fields& fields, ChatShape shape, const MessageKeys& keys, bool padded,
                                              Findings& findings) {
  return Reader(fields, keys, padded, findings).Read(shape);
}

}  // namespace sluice
