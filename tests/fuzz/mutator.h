#pragma once

#include <string>
#include <vector>

#include "tests/fuzz/target.h"

namespace bitsift::fuzz {

// Makes edits that mostly keep an input's syntax, and so reach the code behind the parser: it
// replaces JSON values, members, words and numbers, and moves bracketed runs, such as Jinja's tags.
class Mutator {
 public:
  explicit Mutator(const Target& target);

  const std::vector<std::string>& examples() const { return examples_; }

  void Edit(std::string& input, Dice& dice) const;

 private:
  std::string Word(Dice& dice) const;
  std::string Value(Dice& dice) const;
  void EditJson(std::string& input, Dice& dice) const;
  void EditText(std::string& input, Dice& dice) const;

  std::vector<std::string> examples_;
  std::vector<std::string> dictionary_;
};

}  // namespace bitsift::fuzz
