#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "base/json.h"

namespace bitsift::text {

// A model's tokenizer, chat template and generation files, in memory: read from a folder, or made
// from the metadata of a GGUF file.
struct TextDocuments {
  // Holds a file NAME.jinja for each chat template but the default one.
  static constexpr char kTemplateFolder[] = "additional_chat_templates";

  // Reads the files that docs/users/text.md lists, where `folder` has them.
  static absl::StatusOr<TextDocuments> Read(const std::filesystem::path& folder);

  // Makes `source` the only chat template.
  void SetChatTemplate(std::string source);

  // Whether there is a tokenizer.json, or a file that may stand in for it.
  bool HasTokenizer() const;

  // The bytes of a document, or nullptr if there is none.
  const std::string* Find(const std::string& name) const;

  // An absent document is NOT_FOUND. Errors name the document.
  absl::StatusOr<Json> ParseJson(const std::string& name) const;

  // What errors call a document.
  std::string Describe(const std::string& name) const { return (origin / name).string(); }

  std::filesystem::path origin;
  std::map<std::string, std::string> files;  // By their path in a folder, such as "tokenizer.json".
};

}  // namespace bitsift::text
