#include "server/text/common/text_documents.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "base/files.h"
#include "base/status.h"

namespace bitsift::text {

absl::StatusOr<TextDocuments> TextDocuments::Read(const std::filesystem::path& folder) {
  std::vector<std::string> names = {
      "tokenizer.json",      "tokenizer_config.json", "special_tokens_map.json",
      "chat_template.jinja", "chat_template.json",    "generation_config.json",
      "config.json"};
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder / kTemplateFolder, error), end;
       !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() == ".jinja") {
      names.push_back(kTemplateFolder / entry->path().filename());
    }
  }
  if (!exists(symlink_status(folder / "tokenizer.json", error))) {
    names.insert(names.end(), {"vocab.json", "merges.txt", "added_tokens.json", "tiktoken.model"});
  }
  TextDocuments documents = {.origin = folder};
  for (const std::string& name : names) {
    absl::StatusOr<std::string> bytes = ReadFile(folder / name);
    if (absl::IsNotFound(bytes.status())) continue;
    ASSIGN_OR_RETURN(documents.files[name], std::move(bytes));
  }
  return documents;
}

void TextDocuments::SetChatTemplate(std::string source) {
  std::erase_if(files, [](const auto& file) { return file.first.starts_with(kTemplateFolder); });
  files["chat_template.jinja"] = std::move(source);
}

bool TextDocuments::HasTokenizer() const {
  return files.contains("tokenizer.json") || files.contains("vocab.json") ||
         files.contains("tiktoken.model");
}

const std::string* TextDocuments::Find(const std::string& name) const {
  const auto file = files.find(name);
  return file == files.end() ? nullptr : &file->second;
}

absl::StatusOr<Json> TextDocuments::ParseJson(const std::string& name) const {
  const std::string* bytes = Find(name);
  if (bytes == nullptr) return absl::NotFoundError("there is no " + Describe(name));
  absl::StatusOr<Json> document = ParseJsonFile(*bytes);
  RETURN_IF_ERROR(WithContext(document.status(), Describe(name)));
  return document;
}

}  // namespace bitsift::text
