#include "server/checkpoint/hub_name.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "server/checkpoint/model_files.h"

namespace bitsift {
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
  const size_t at = text.find('@');
  HubName name = {
      .repository = std::string(text.substr(0, at)),
      .revision = at == std::string_view::npos ? "main" : std::string(text.substr(at + 1)),
  };
  const std::vector<std::string> parts = absl::StrSplit(name.repository, '/');
  if (parts.size() > 2 || !std::ranges::all_of(parts, IsRepositoryPart)) return std::nullopt;
  const std::vector<std::string> steps = absl::StrSplit(name.revision, '/');
  if (!std::ranges::all_of(steps, IsPlainName)) return std::nullopt;
  return name;
}

bool IsCommit(std::string_view text) { return IsHex(text, 40); }

bool IsSha256(std::string_view text) { return IsHex(text, 64); }

}  // namespace bitsift
