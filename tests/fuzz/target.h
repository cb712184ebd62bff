// What libFuzzer and the seeded property tests both run: groups of parsers, each with the
// properties that must hold for any input.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kernels/random.h"

namespace bitsift::fuzz {

struct Target {
  std::string_view name;
  // Aborts if a property fails. Returns whether the input was good enough to be used.
  bool (*check)(std::string_view input);
  // Good inputs, made from the fixtures.
  std::vector<std::string> (*examples)();
  // Words that the parsers know and the examples may lack, with white space between them.
  std::string_view dictionary;
};

extern const Target kChat, kCheckpoint, kEvents, kFormat, kGguf, kNotation, kRecords, kReply,
    kRequests, kStrings, kText, kTokenizer, kWeights;

// Ends the program if there is none.
const Target& FindTarget(std::string_view name);

[[noreturn]] void Fail(const char* file, int line, const char* property);

#define REQUIRE(...) \
  ((__VA_ARGS__) ? void() : ::bitsift::fuzz::Fail(__FILE__, __LINE__, #__VA_ARGS__))

// Whether it is OK. A refusal must say why, and must not be an internal error.
bool Accepted(const absl::Status& status);

template <typename T>
bool Accepted(const absl::StatusOr<T>& result) {
  return Accepted(result.status());
}

// One input holds several files, each after a line "==> NAME". What comes first has the name "".
using Sections = std::map<std::string, std::string>;
inline constexpr std::string_view kSectionMark = "\n==> ";
Sections SplitSections(std::string_view input);
std::string JoinSections(const Sections& sections);

// As an editor on Windows saves it: with a byte order mark, and CRLF.
std::string AsOnWindows(const std::string& text);

// The files in a folder of the fixtures, at any depth, without the oracles' results.
Sections ReadFixture(const std::string& folder);
std::string ReadFixtureFile(const std::string& name);
// The folders in a folder, as ReadFixture takes them. Sorted.
std::vector<std::string> ListFixtures(const std::string& folder);

// Makes these the only files of the process's temporary folder, and returns that.
std::filesystem::path WriteFolder(const Sections& files);

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}
  // For a check's own choices, which must be the same whenever it has the same input.
  explicit Dice(std::string_view input) : seed_(std::hash<std::string_view>()(input)) {}

  size_t Below(size_t count) { return RandomBits(seed_, throws_++) % count; }
  const auto& Among(const auto& items) { return items[Below(std::size(items))]; }

 private:
  uint64_t seed_;
  uint64_t throws_ = 0;
};

}  // namespace bitsift::fuzz
