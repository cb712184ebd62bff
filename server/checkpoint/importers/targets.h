#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

struct pcre2_real_code_8;

namespace bitsift::checkpoint {

// Maps modules to numbers by the "targets" of compressed-tensors. A target is a module's name,
// "re:" and a regular expression that matches from the start of a name, or the name of a class.
class TargetMatcher {
 public:
  absl::Status Add(const std::string& target, int number);

  // A name beats the expressions, which are tried in sorted order, and an expression beats a class.
  // Fails if the expressions take too many steps.
  absl::StatusOr<std::optional<int>> Find(const std::string& name,
                                          const std::string& class_name) const;

 private:
  struct Expression {
    std::shared_ptr<pcre2_real_code_8> code;
    int number = 0;
  };

  std::map<std::string, int> names_;
  std::map<std::string, Expression> expressions_;
};

}  // namespace bitsift::checkpoint
