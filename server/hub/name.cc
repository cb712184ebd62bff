#include "server/hub/name.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::hub {
namespace {

bool IsWordCharacter(char c) { return absl::ascii_isalnum(c) || c == '_'; }

// The hub's rule for an owner or a name. The cache joins the two with "--".
bool IsRepositoryPart(const std::string& part) {
  constexpr size_t kMaxLength = 96;
  if (part.empty() || part.size() > kMaxLength) return false;
  if (!IsWordCharacter(part.front()) || !IsWordCharacter(part.back())) return false;
  if (absl::StrContains(part, "--") || absl::StrContains(part, "..")) return false;
  return std::ranges::all_of(part,
                             [](char c) { return IsWordCharacter(c) || c == '-' || c == '.'; });
}

bool IsHex(std::string_view text, size_t length) {
  return text.size() == length &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace

std::optional<HubName> HubName::Parse(std::string_view text) {
  // As Ollama spells a name on the hub.
  if (constexpr std::string_view kHost = "hf.co/"; text.starts_with(kHost)) {
    text.remove_prefix(kHost.size());
  }
  // Git allows no colon in a revision.
  const auto part_after = [text](char mark, const char* ends) -> std::optional<std::string> {
    const size_t start = text.find(mark);
    if (start == std::string_view::npos) return std::nullopt;
    return std::string(text.substr(start + 1, text.find_first_of(ends, start) - start - 1));
  };
  const std::optional<std::string> tag = part_after(':', "@");
  HubName name = {
      .repository = std::string(text.substr(0, text.find_first_of("@:"))),
      .revision = part_after('@', ":").value_or("main"),
      .tag = tag.value_or(""),
  };
  const std::vector<std::string> parts = absl::StrSplit(name.repository, '/');
  if (parts.size() > 2 || !std::ranges::all_of(parts, IsRepositoryPart)) return std::nullopt;
  if (!checkpoint::IsPlainPath(name.revision) || (tag && !checkpoint::IsPlainPath(*tag)))
    return std::nullopt;
  if (std::ranges::count(text, ':') > 1) return std::nullopt;
  return name;
}

bool IsCommit(std::string_view text) { return IsHex(text, 40); }

bool IsSha256(std::string_view text) { return IsHex(text, 64); }

}  // namespace bitsift::hub
