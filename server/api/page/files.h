#pragma once

#include <span>
#include <string_view>

namespace bitsift::api {

struct PageFile {
  std::string_view name;
  std::string_view content;
};

// The files in static/, which cmake/EmbedPage.cmake builds into the program.
std::span<const PageFile> PageFiles();

}  // namespace bitsift::api
