#include "server/checkpoint/hub_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/files.h"
#include "base/status.h"
#include "server/checkpoint/model_files.h"

namespace bitsift {
namespace {

// An empty variable counts as unset.
std::string Variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? fallback : value;
}

std::string HomeFolder() {
  if (std::string home = Variable("HOME"); !home.empty()) return home;
  // Services often run without HOME.
  passwd entry = {};
  passwd* found = nullptr;
  std::array<char, 4096> strings;
  getpwuid_r(getuid(), &entry, strings.data(), strings.size(), &found);
  return found == nullptr ? "/" : found->pw_dir;
}

// No shell expands a "~" that comes from a unit or Compose file.
std::filesystem::path PathVariable(const char* name, const std::filesystem::path& fallback) {
  const std::string value = Variable(name, fallback);
  return value.starts_with("~/") ? HomeFolder() + value.substr(1) : value;
}

absl::StatusOr<std::string> FindToken(const std::filesystem::path& file) {
  std::string token = Variable("HF_TOKEN");
  const std::string source = token.empty() ? file.string() : "HF_TOKEN";
  if (token.empty()) token = ReadFile(file).value_or("");
  absl::StripAsciiWhitespace(&token);
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return Invalid("%s must hold only a token: no second line, space or byte order mark", source);
  }
  return token;
}

absl::StatusOr<std::chrono::seconds> FindStallLimit() {
  constexpr int kMaxSeconds = 24 * 60 * 60;
  const std::string text = Variable("HF_HUB_DOWNLOAD_TIMEOUT", "30");
  int64_t seconds = 0;
  if (!absl::SimpleAtoi(text, &seconds) || seconds <= 0) {
    return Invalid("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds above 0, got %s",
                   Quoted(text));
  }
  return std::chrono::seconds(std::min<int64_t>(seconds, kMaxSeconds));
}

}  // namespace

absl::StatusOr<HubSettings> HubSettings::FromEnvironment() {
  HubSettings settings;
  settings.endpoint = Variable("HF_ENDPOINT", "https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    return Invalid("HF_ENDPOINT must start with https:// or http://, got %s",
                   Quoted(settings.endpoint));
  }
  const std::filesystem::path home = PathVariable(
      "HF_HOME", PathVariable("XDG_CACHE_HOME", HomeFolder() + "/.cache") / "huggingface");
  settings.cache = PathVariable("HF_HUB_CACHE", home / "hub");
  const std::string offline = absl::AsciiStrToLower(Variable("HF_HUB_OFFLINE"));
  settings.offline = offline == "1" || offline == "on" || offline == "yes" || offline == "true";
  ASSIGN_OR_RETURN(settings.token, FindToken(PathVariable("HF_TOKEN_PATH", home / "token")));
  ASSIGN_OR_RETURN(settings.stall_limit, FindStallLimit());
  return settings;
}

}  // namespace bitsift
