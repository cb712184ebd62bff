#include "server/text/jinja/template.h"

#include "base/utf8.h"
#include "server/text/jinja/limits.h"
#include "server/text/jinja/parser/statement_parser.h"
#include "server/text/jinja/renderer.h"

namespace bitsift::jinja {
namespace {

absl::Status AtLine(const Error& error, int line) {
  return {error.status.code(),
          WholeCharacters(absl::StrFormat("line %d: %s", line, error.status.message()))};
}

}  // namespace

absl::StatusOr<Template> Template::Parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    return Invalid("expected at most %d bytes, got %d", kMaxSourceBytes, source.size());
  }
  if (const std::optional<size_t> offset = FindInvalidUtf8(source)) {
    return Invalid("not valid UTF-8 at byte %d", *offset);
  }
  int line = 1;
  try {
    const std::vector<Token> tokens = Lex(source, line);
    TokenReader reader(tokens, line);
    return Template(std::make_shared<const Block>(ParseStatements(reader)));
  } catch (const Error& error) {
    return AtLine(error, line);
  }
}

absl::StatusOr<MarkedText> Template::Render(Variables variables) const {
  int line = 1;
  try {
    return RenderBlock(*statements_, std::move(variables), line);
  } catch (const Error& error) {
    return AtLine(error, line);
  }
}

}  // namespace bitsift::jinja
