#include "server/cli/flags/near_miss.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace bitsift::cli {
namespace {

// What Ollama, llama.cpp and vLLM call our commands and flags.
constexpr std::pair<const char*, const char*> kSynonyms[] = {
    {"run", "chat"},
    {"list", "models"},
    {"rm", "remove"},
    {"host", "http"},
    {"port", "http"},
    {"quantization", "quantize"},
    {"ctx-size", "context"},
    {"max-model-len", "context"},
    {"max-num-seqs", "max-batch"},
};

// In lower case, with "-" for "_" and no dashes in front.
std::string PlainSpelling(std::string_view name) {
  std::string plain(name.substr(std::min(name.find_first_not_of('-'), name.size())));
  std::ranges::replace(plain, '_', '-');
  return absl::AsciiStrToLower(plain);
}

// Lower is closer.
enum class Likeness { kSame, kSynonym, kOneSlip, kStart, kTwoSlips, kPart, kNone };

Likeness LikenessOf(const std::string& given, const std::string& name) {
  if (given == name) return Likeness::kSame;
  for (const auto& [theirs, ours] : kSynonyms) {
    if (given == theirs && name == ours) return Likeness::kSynonym;
  }
  // A short word is close to too many.
  if (given.size() < 3) return Likeness::kNone;
  if (IsWithinSlips(given, name, 1)) return Likeness::kOneSlip;
  if (name.starts_with(given)) return Likeness::kStart;
  if (given.size() > 5 && IsWithinSlips(given, name, 2)) return Likeness::kTwoSlips;
  return absl::StrContains(name, "-" + given) ? Likeness::kPart : Likeness::kNone;
}

}  // namespace

bool IsWithinSlips(std::string_view a, std::string_view b, int slips) {
  const size_t alike = std::ranges::mismatch(a, b).in1 - a.begin();
  a.remove_prefix(alike);
  b.remove_prefix(alike);
  if (a.empty() || b.empty()) return std::cmp_less_equal(a.size() + b.size(), slips);
  if (slips == 0) return false;
  const auto after = [&](size_t in_a, size_t in_b) {
    return IsWithinSlips(a.substr(in_a), b.substr(in_b), slips - 1);
  };
  const bool swapped = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return after(1, 0) || after(0, 1) || after(1, 1) || (swapped && after(2, 2));
}

std::string DidYouMean(std::string_view given, const std::set<std::string>& names) {
  constexpr size_t kMostSuggestions = 3;
  Likeness best = Likeness::kNone;
  std::vector<std::string> closest;
  for (const std::string& name : names) {
    const Likeness likeness = LikenessOf(PlainSpelling(given), PlainSpelling(name));
    if (likeness < best) closest.clear();
    best = std::min(best, likeness);
    if (likeness == best && closest.size() < kMostSuggestions) closest.push_back(name);
  }
  if (best == Likeness::kNone) return "";
  return absl::StrCat(": did you mean ", absl::StrJoin(closest, " or "), "?");
}

}  // namespace bitsift::cli
