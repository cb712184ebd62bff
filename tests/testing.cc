#include "tests/testing.h"

#include <cstdlib>
#include <fstream>
#include <string>

namespace bitsift {

std::filesystem::path FixturePath(std::string_view relative) {
  const char* moved = std::getenv("BITSIFT_FIXTURES");
  return std::filesystem::path(moved != nullptr ? moved : BITSIFT_SOURCE_FIXTURES) / relative;
}

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "bitsift-test-XXXXXX";
  EXPECT_NE(mkdtemp(pattern.data()), nullptr);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TempFolder::Write(std::string_view relative,
                                        std::string_view contents) const {
  std::filesystem::path file = path_ / relative;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

}  // namespace bitsift
