#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace bitsift::cli {

struct ConfigValue {
  // kText includes whole numbers, which turn into text without loss.
  enum class Kind { kText, kFraction, kBoolean, kList };

  Kind kind = Kind::kText;
  std::vector<std::string> texts;  // one, unless it is a list
  std::string place;               // "FILE:LINE"
};

// By key, with "-" for "_".
using ConfigTable = std::map<std::string, ConfigValue>;

// By name, such as "cache.list". The keys above the first table have the name "".
using ConfigTables = std::map<std::string, ConfigTable>;

// Reads a TOML file, and does not check its keys. Errors name the file and the line.
absl::StatusOr<ConfigTables> ReadConfigFile(const std::string& path);

}  // namespace bitsift::cli
