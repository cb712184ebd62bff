// Chat templates as people copy and save them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift::text {

// Extracts the Jinja source from a file's bytes, which are either that source or JSON: a whole
// tokenizer_config.json, or a string or member copied from one. Errors say why the template could
// serve no model.
absl::StatusOr<std::string> ParseChatTemplateFile(std::string_view bytes);

// ParseChatTemplateFile of a file's contents. Errors name the path.
absl::StatusOr<std::string> ReadChatTemplateFile(const std::filesystem::path& path);

// Refuses a template that is still inside JSON or a Markdown code fence. Such a text is valid Jinja
// too, and would write the quotes, backslashes or fence into every prompt.
absl::Status CheckIsBareTemplate(std::string_view bytes);

// Whether spaces at the end of a line, or blank lines at the end of the file, reach the prompt.
// Editors do not show them, and Jinja keeps them.
bool WritesTrailingSpace(std::string_view bytes);

}  // namespace bitsift::text
