// Checks GGUF files that hold a vocabulary, such as llama.cpp's models/ggml-vocab-*.gguf. Each
// whose architecture we run must load. Where FILE.inp has texts, FILE.out has a line of ids for
// each.
#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/status.h"
#include "server/checkpoint/gguf/architectures/architectures.h"
#include "server/checkpoint/gguf/gguf.h"
#include "server/checkpoint/gguf/text/text.h"
#include "server/text/model_text.h"

namespace bitsift::checkpoint {
namespace {

absl::StatusOr<std::string> CheckVocabulary(const std::string& path) {
  ASSIGN_OR_RETURN(const Gguf gguf, Gguf::Open(path));
  if (!CheckGgufText(gguf.metadata).ok() && !FindGgufArchitecture(gguf.metadata).ok()) {
    return "an architecture that we do not run";
  }
  text::TextDocuments documents = {.origin = path};
  ASSIGN_OR_RETURN(documents.files, ReadGgufTextFiles(path));
  ASSIGN_OR_RETURN(const text::ModelText model, text::ModelText::Parse(documents));
  const absl::StatusOr<std::string> input = ReadFile(path + ".inp");
  if (absl::IsNotFound(input.status())) return "loads";
  RETURN_IF_ERROR(input.status());
  ASSIGN_OR_RETURN(const std::string output, ReadFile(path + ".out"));

  // Both files end with their separator, except for Gemma 4's texts.
  std::vector<std::string> texts = absl::StrSplit(*input, "\n__ggml_vocab_test__\n");
  if (!texts.back().empty()) texts.emplace_back();
  std::vector<std::string> lines = absl::StrSplit(output, '\n');
  if (texts.size() != lines.size()) return Invalid("the numbers of texts and of lines differ");
  for (size_t i = 0; i + 1 < texts.size(); ++i) {
    ASSIGN_OR_RETURN(const std::vector<int32_t> ids,
                     model.tokenizer().Encode(texts[i], {.add_special_tokens = false}));
    absl::StripAsciiWhitespace(&lines[i]);
    if (const std::string got = absl::StrJoin(ids, " "); got != lines[i]) {
      return Invalid("text %d: expected %.2000s, got %.2000s", i, lines[i], got);
    }
    ASSIGN_OR_RETURN(const std::string decoded, model.tokenizer().Decode(ids));
    if (decoded != texts[i]) return Invalid("text %d decodes to \"%.2000s\"", i, decoded);
  }
  return absl::StrFormat("%d texts have the right ids, and decode to themselves", texts.size() - 1);
}

}  // namespace
}  // namespace bitsift::checkpoint

int main(int argc, char** argv) {
  if (argc < 2) {
    absl::FPrintF(stderr, "usage: check_vocabularies FILE.gguf...\n");
    return 2;
  }
  bool failed = false;
  for (int i = 1; i < argc; ++i) {
    const absl::StatusOr<std::string> result = bitsift::checkpoint::CheckVocabulary(argv[i]);
    absl::PrintF("%s: %s\n", argv[i], result.ok() ? *result : result.status().ToString());
    failed = failed || !result.ok();
  }
  return failed ? 1 : 0;
}
