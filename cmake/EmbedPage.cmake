# Writes the C++ file that defines PageFiles, from server/api/page/files.h.
#
# Usage: cmake -DOUTPUT=FILE -DFILES=FILE;... -P EmbedPage.cmake

set(entries "")
foreach(file IN LISTS FILES)
  cmake_path(GET file FILENAME name)
  file(READ ${file} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND entries "      {\"${name}\", \"${bytes}\"sv},\n")
endforeach()

file(WRITE ${OUTPUT} "\
#include \"server/api/page/files.h\"

std::span<const bitsift::api::PageFile> bitsift::api::PageFiles() {
  using namespace std::string_view_literals;
  static constexpr PageFile kFiles[] = {
${entries}  };
  return kFiles;
}
")
