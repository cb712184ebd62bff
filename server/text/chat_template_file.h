// Chat templates as people copy and save them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift {

struct ChatTemplateFile {
  std::string source;   // Jinja
  std::string warning;  // if white space that an editor does not show would reach the prompt
};

// The bytes hold the source as it is, or as JSON does: a whole tokenizer_config.json, or a string
// or member copied from one. Errors say why the template could serve no model.
absl::StatusOr<ChatTemplateFile> ParseChatTemplateFile(std::string_view bytes);

// The same from a file, which errors name.
absl::StatusOr<ChatTemplateFile> ReadChatTemplateFile(const std::filesystem::path& path);

// Refuses a template that is still inside JSON or a Markdown code fence. Those are valid Jinja too,
// which would write the quotes, backslashes or fence into every prompt.
absl::Status CheckIsBareTemplate(std::string_view bytes);

}  // namespace bitsift
