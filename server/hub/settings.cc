#include "server/hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::hub {
namespace {

// An empty variable counts as unset.
std::string Variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? fallback : value;
}

// The first of `names` that is set in the environment, or the very first if none is.
const char* FirstSet(std::initializer_list<const char*> names) {
  const auto* set = std::ranges::find_if(names, [](auto name) { return !Variable(name).empty(); });
  return set == names.end() ? *names.begin() : *set;
}

bool IsOn(const char* name) {
  const std::string value = absl::AsciiStrToLower(absl::StripAsciiWhitespace(Variable(name)));
  return value == "1" || value == "on" || value == "yes" || value == "true";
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

// No shell expands a "~", $NAME or ${NAME} that comes from a unit or Compose file, so
// huggingface_hub does. It leaves the names of unset variables as they are.
std::filesystem::path PathVariable(const char* name, const std::filesystem::path& fallback) {
  std::string path = Variable(name);
  if (path.empty()) return fallback;
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, HomeFolder());
  for (size_t at = 0; (at = path.find('$', at)) != std::string::npos;) {
    const bool has_braces = path[at + 1] == '{';
    const size_t start = at + 1 + has_braces;
    size_t end = start;
    while (absl::ascii_isalnum(path[end]) || path[end] == '_') ++end;
    const char* value = std::getenv(path.substr(start, end - start).c_str());
    const bool expands = value != nullptr && (!has_braces || path[end] == '}');
    if (expands) path.replace(at, end + has_braces - at, value);
    at += expands ? std::string_view(value).size() : 1;
  }
  return path;
}

void FindToken(const std::filesystem::path& file, HubSettings& settings) {
  if (IsOn("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
    settings.why_no_token = "HF_HUB_DISABLE_IMPLICIT_TOKEN is set";
    return;
  }
  std::string source = FirstSet({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  absl::StatusOr<std::string>& token = settings.token;
  token = std::string(absl::StripAsciiWhitespace(Variable(source.c_str())));
  if (token->empty() && checkpoint::HasEntry(file)) {
    source = file;
    token = ReadTextFile(file);
  }
  if (token.ok()) {
    absl::StripAsciiWhitespace(&*token);
    if (!std::ranges::all_of(*token, absl::ascii_isgraph)) {
      token = Invalid("%s must hold only a token, with no second line or space", source);
    }
  } else if (!absl::IsInvalidArgument(token.status())) {
    // A shared HF_HOME may hold another user's token, and public models need none.
    settings.why_no_token = std::string(token.status().message());
    token = "";
  }
}

// Rounds up, since to libcurl a limit of zero is no limit.
template <typename Duration>
absl::StatusOr<Duration> SecondsVariable(const char* name, double fallback, double most) {
  const std::string text = Variable(name, "0");
  double seconds = 0;
  if (!absl::SimpleAtod(text, &seconds) || std::isnan(seconds) || seconds < 0) {
    return Invalid("%s must be a number of seconds, got %s", name, checkpoint::Quoted(text));
  }
  return std::chrono::ceil<Duration>(
      std::chrono::duration<double>(seconds == 0 ? fallback : std::min(seconds, most)));
}

void FindCertificates(HubSettings& settings) {
  settings.ca_folder = Variable("SSL_CERT_DIR");
  const std::string bundle =
      Variable(FirstSet({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}));
  // Python's requests takes a folder for a bundle.
  std::error_code ignored;
  (std::filesystem::is_directory(bundle, ignored) ? settings.ca_folder : settings.ca_file) = bundle;
}

}  // namespace

std::filesystem::path UserCacheFolder() {
  return PathVariable("XDG_CACHE_HOME", HomeFolder() + "/.cache");
}

absl::StatusOr<HubSettings> HubSettings::FromEnvironment() {
  HubSettings settings;
  settings.endpoint = Variable("HF_ENDPOINT", "https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    return Invalid("HF_ENDPOINT must start with https:// or http://, got %s",
                   checkpoint::Quoted(settings.endpoint));
  }
  const std::filesystem::path home = PathVariable("HF_HOME", UserCacheFolder() / "huggingface");
  FindToken(PathVariable("HF_TOKEN_PATH", home / "token"), settings);
  FindCertificates(settings);
  settings.cache = PathVariable(FirstSet({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}), home / "hub");
  settings.uses_symlinks = !IsOn("HF_HUB_DISABLE_SYMLINKS");
  const char* offline = FirstSet({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  if (IsOn(offline)) settings.offline_variable = offline;
  ASSIGN_OR_RETURN(
      settings.stall_timeout,
      SecondsVariable<std::chrono::seconds>("HF_HUB_DOWNLOAD_TIMEOUT", 30, /*most=*/24 * 60 * 60));
  ASSIGN_OR_RETURN(settings.etag_timeout, SecondsVariable<std::chrono::milliseconds>(
                                              "HF_HUB_ETAG_TIMEOUT", 1, /*most=*/10));
  return settings;
}

}  // namespace bitsift::hub
