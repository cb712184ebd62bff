#include "tests/fuzz/mutator.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace bitsift::fuzz {
namespace {

constexpr size_t kNowhere = std::string::npos;
constexpr uint64_t kEdges[] = {
    0,          1,    2,   3,     4,          7,          8,          16,         32,
    64,         128,  256, 65536, 0x7FFFFFFF, 0xFFFFFFFF, 1ULL << 32, 1ULL << 62, (1ULL << 63) - 1,
    1ULL << 63, ~0ULL};
constexpr const char* kStrays[] = {"null",
                                   "true",
                                   "false",
                                   "-1",
                                   "0.5",
                                   "1.0",
                                   "3e38",
                                   "2e-38",
                                   "1e300",
                                   "-1e-300",
                                   "[]",
                                   "[[]]",
                                   "[0]",
                                   "[1,2]",
                                   "\"\"",
                                   "{}",
                                   "-9223372036854775808"};
// Characters of each length, those that normalizers and line ends treat specially, and fragments.
constexpr const char* kCharacters[] = {
    " ",      "\n",     "\r",     "\t",     "\u00e9", "\u0301",     "\u0316", "\u4f60", "\u2581",
    "\uFEFF", "\uFDFA", "\u1100", "\u1161", "\u11A7", "\U0001F600", "\xC3",   "\x80",   "\xED\xA0"};

struct Run {
  size_t begin = 0;
  size_t size = 0;
};

// The first of `marks` after a random place, or else before it.
size_t FindAny(const std::string& text, std::string_view marks, Dice& dice) {
  const size_t found = text.find_first_of(marks, dice.Below(text.size() + 1));
  return found != kNowhere ? found : text.find_first_of(marks);
}

// Up to the comma or bracket that ends the JSON value, or member, at `begin`. With `one_group`,
// only to the end of the brackets that open there.
Run BalancedRun(const std::string& text, size_t begin, bool one_group = false) {
  int depth = 0;
  bool in_string = false;
  size_t end = begin;
  for (; end < text.size(); ++end) {
    const char c = text[end];
    if (in_string && c == '\\') ++end;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    const bool closes = c == ']' || c == '}' || c == ')';
    if (depth == 0 && (closes || c == ',')) break;
    depth += (c == '[' || c == '{' || c == '(') - closes;
    if (one_group && closes && depth == 0) return {begin, end + 1 - begin};
  }
  return {begin, std::min(end, text.size()) - begin};
}

// What follows one of `marks`, or the start if there is none.
Run RunAfter(const std::string& text, std::string_view marks, Dice& dice) {
  return BalancedRun(text, FindAny(text, marks, dice) + 1);
}

Run WordAt(const std::string& text, size_t place) {
  const auto in_word = [&](size_t i) { return absl::ascii_isalnum(text[i]) || text[i] == '_'; };
  while (place < text.size() && !in_word(place)) ++place;
  size_t end = place;
  while (place > 0 && in_word(place - 1)) --place;
  while (end < text.size() && in_word(end)) ++end;
  return {place, end - place};
}

Run AnyWord(const std::string& text, Dice& dice) {
  return WordAt(text, dice.Below(text.size() + 1));
}

// A tag, an object, a list, or arguments.
Run AnyGroup(const std::string& text, Dice& dice) {
  const size_t begin = FindAny(text, dice.Below(2) == 0 ? "{" : "{[(", dice);
  return begin == kNowhere ? AnyWord(text, dice) : BalancedRun(text, begin, /*one_group=*/true);
}

std::string Copy(const std::string& text, Run run) { return text.substr(run.begin, run.size); }

void Replace(std::string& text, Run run, const std::string& other) {
  text.replace(run.begin, run.size, other);
}

std::string Number(Dice& dice) {
  return std::to_string(dice.Below(3) == 0 ? dice.Below(40) : dice.Among(kEdges));
}

void EditBytes(std::string& input, Dice& dice) {
  if (input.empty()) return;
  const size_t place = dice.Below(input.size());
  const uint64_t edge = dice.Among(kEdges);
  switch (dice.Below(6)) {
    case 0: input.resize(place); break;
    case 1: input.erase(place, 1 + dice.Below(8)); break;
    case 2: input[place] = static_cast<char>(input[place] ^ 1 << dice.Below(8)); break;
    case 3: std::memcpy(&input[place], &edge, std::min<size_t>(input.size() - place, 4)); break;
    default: input.insert(place, dice.Among(kCharacters));
  }
}

}  // namespace

Mutator::Mutator(const Target& target)
    : examples_(target.examples()),
      dictionary_(absl::StrSplit(std::string(target.dictionary), absl::ByAnyChar(" \n"),
                                 absl::SkipEmpty())) {}

void Mutator::Edit(std::string& input, Dice& dice) const {
  const size_t kind = dice.Below(8);
  if (kind == 0) return EditBytes(input, dice);
  if (kind < 5 && input.find("\":") != kNowhere) return EditJson(input, dice);
  EditText(input, dice);
}

std::string Mutator::Word(Dice& dice) const {
  const std::string& example = dice.Among(examples_);
  return dice.Below(3) == 0 ? Copy(example, AnyWord(example, dice)) : dice.Among(dictionary_);
}

std::string Mutator::Value(Dice& dice) const {
  const std::string& example = dice.Among(examples_);
  switch (dice.Below(4)) {
    case 0: return dice.Among(kStrays);
    case 1: return Number(dice);
    case 2: return '"' + Word(dice) + '"';
    default: return Copy(example, RunAfter(example, ":", dice));
  }
}

void Mutator::EditJson(std::string& input, Dice& dice) const {
  const std::string& example = dice.Among(examples_);
  const Run item = RunAfter(input, ",", dice);
  const size_t end = item.begin + item.size;
  switch (dice.Below(8)) {
    case 0: input.erase(item.begin, item.size + 1); break;
    case 1: input.insert(end, "," + Copy(input, item)); break;
    case 2: input.insert(end, "," + Copy(example, RunAfter(example, "{,", dice))); break;
    case 3: {
      const std::string key = Word(dice);
      input.insert(end, ",\"" + key + "\":" + Value(dice));
      break;
    }
    default: {
      const Run value = RunAfter(input, ":[", dice);
      Replace(input, value, Value(dice));
    }
  }
}

void Mutator::EditText(std::string& input, Dice& dice) const {
  const std::string& example = dice.Among(examples_);
  const Run word = AnyWord(input, dice);
  const Run group = AnyGroup(input, dice);
  const size_t digit = std::min(FindAny(input, "0123456789", dice), input.size());
  switch (dice.Below(8)) {
    case 0: Replace(input, WordAt(input, digit), Number(dice)); break;
    case 1: Replace(input, word, Word(dice)); break;
    case 2: input.insert(word.begin + word.size, Word(dice)); break;
    case 3: Replace(input, word, Value(dice)); break;
    case 4: Replace(input, group, Copy(example, AnyGroup(example, dice))); break;
    case 5: input.insert(group.begin, Copy(example, AnyGroup(example, dice))); break;
    case 6: input.insert(group.begin, Copy(input, group)); break;
    default: {
      const size_t begin =
          std::min(example.find(kSectionMark, dice.Below(example.size() + 1)), example.size());
      input += example.substr(begin, example.find(kSectionMark, begin + 1) - begin);
    }
  }
}

}  // namespace bitsift::fuzz
