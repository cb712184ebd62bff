#include "tests/fuzz/target.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "tests/testing.h"

namespace bitsift::fuzz {

namespace fs = std::filesystem;

const Target& FindTarget(std::string_view name) {
  std::string known;
  for (const Target* target :
       {&kChat, &kCheckpoint, &kEvents, &kFormat, &kGguf, &kNotation, &kRecords, &kReply,
        &kRequests, &kStrings, &kText, &kTokenizer, &kWeights}) {
    if (target->name == name) return *target;
    known.append(" ").append(target->name);
  }
  absl::FPrintF(stderr, "unknown target \"%s\": expected one of%s\n", name, known);
  std::exit(2);
}

void Fail(const char* file, int line, const char* property) {
  absl::FPrintF(stderr, "%s:%d: this does not hold: %s\n", file, line, property);
  std::abort();
}

bool Accepted(const absl::Status& status) {
  REQUIRE(status.ok() || !status.message().empty());
  REQUIRE(!absl::IsInternal(status) && !absl::IsUnknown(status));
  return status.ok();
}

Sections SplitSections(std::string_view input) {
  Sections sections;
  for (std::string_view name;;) {
    const size_t end = input.find(kSectionMark);
    sections[std::string(name)] = input.substr(0, end);
    if (end == std::string_view::npos) return sections;
    input.remove_prefix(end + kSectionMark.size());
    name = input.substr(0, input.find('\n'));
    input.remove_prefix(std::min(name.size() + 1, input.size()));
  }
}

std::string JoinSections(const Sections& sections) {
  std::string input;
  for (const auto& [name, contents] : sections) {
    if (!name.empty()) input.append(kSectionMark).append(name).append("\n");
    input += contents;
  }
  return input;
}

std::string AsOnWindows(const std::string& text) {
  const std::string mark = "\uFEFF";
  return (text.starts_with(mark) ? "" : mark) +
         absl::StrReplaceAll(text, {{"\r\n", "\r\n"}, {"\n", "\r\n"}});
}

Sections ReadFixture(const std::string& folder) {
  Sections files;
  const fs::path root = FixturePath(folder);
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file() || entry.path().filename() == "expected.json") continue;
    files[entry.path().lexically_relative(root)] = ReadFile(entry.path()).value();
  }
  return files;
}

std::vector<std::string> ListFixtures(const std::string& folder) {
  std::vector<std::string> folders;
  for (const auto& entry : fs::directory_iterator(FixturePath(folder))) {
    if (entry.is_directory()) folders.push_back(folder / entry.path().filename());
  }
  std::ranges::sort(folders);
  return folders;
}

fs::path WriteFolder(const Sections& files) {
  static const TempFolder folder;
  for (const auto& entry : fs::directory_iterator(folder.path())) remove_all(entry.path());
  for (const auto& [name, contents] : files) folder.Write(name, contents);
  return folder.path();
}

std::string ReadFixtureFile(const std::string& name) { return ReadFile(FixturePath(name)).value(); }

}  // namespace bitsift::fuzz
