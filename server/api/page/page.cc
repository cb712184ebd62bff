#include "server/api/page/page.h"

#include <algorithm>

#include "server/api/page/files.h"

namespace bitsift::api {
namespace {

// The page may reach only its own server, and no other page may frame it. With Trusted Types
// required and no policy allowed, the browser refuses to parse any string as markup or script.
constexpr char kContentSecurityPolicy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

const PageFile* FindPageFile(std::string_view path) {
  constexpr std::string_view kFolder = "/page/";
  constexpr std::string_view kIndex = "index.html";
  const bool is_in_folder = path.starts_with(kFolder) && !path.ends_with(kIndex);
  if (path != "/" && !is_in_folder) return nullptr;
  const std::span<const PageFile> files = PageFiles();
  const auto found = std::ranges::find(files, is_in_folder ? path.substr(kFolder.size()) : kIndex,
                                       &PageFile::name);
  return found == files.end() ? nullptr : &*found;
}

const char* ContentTypeOf(const PageFile& file) {
  if (file.name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (file.name.ends_with(".css")) return "text/css; charset=utf-8";
  if (file.name.ends_with(".svg")) return "image/svg+xml";
  return "text/html; charset=utf-8";
}

}  // namespace

bool IsPagePath(std::string_view path) { return FindPageFile(path) != nullptr; }

HttpAnswer AnswerPage(std::string_view path) {
  const PageFile& file = *FindPageFile(path);
  return {.body = std::string(file.content),
          .content_type = ContentTypeOf(file),
          .headers = {{"Content-Security-Policy", kContentSecurityPolicy},
                      {"X-Content-Type-Options", "nosniff"},
                      // After an upgrade, a browser must not mix old modules with new ones.
                      {"Cache-Control", "no-cache"}}};
}

}  // namespace bitsift::api
