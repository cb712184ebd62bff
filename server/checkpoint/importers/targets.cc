#include "server/checkpoint/importers/targets.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

// A step of matching can read a whole name, so both steps and names are bounded. Usual targets take
// a few hundred steps.
constexpr int kMaxSteps = 100'000;
constexpr size_t kMaxNameBytes = 256;
constexpr size_t kMaxExpressions = 4096;
constexpr uint32_t kMaxHeapKibibytes = 16 << 10;

// PCRE2's own limit is for one match. This callout limits all the matches of a name together.
int CountStep(pcre2_callout_block* /*block*/, void* steps) {
  return ++*static_cast<int*>(steps) > kMaxSteps ? PCRE2_ERROR_MATCHLIMIT : 0;
}

}  // namespace

absl::Status TargetMatcher::Add(const std::string& target, int number) {
  if (!target.starts_with("re:")) {
    names_[target] = number;
    return absl::OkStatus();
  }
  if (expressions_.size() == kMaxExpressions) {
    return Invalid("more than %d targets are regular expressions", kMaxExpressions);
  }
  int error = 0;
  size_t offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(target.data() + 3), target.size() - 3,
                    PCRE2_ANCHORED | PCRE2_AUTO_CALLOUT, &error, &offset, nullptr);
  if (code == nullptr) {
    std::array<PCRE2_UCHAR, 128> message{};
    pcre2_get_error_message(error, message.data(), message.size());
    return Invalid("the target %s is not a regular expression: %s", Quoted(target),
                   reinterpret_cast<const char*>(message.data()));
  }
  expressions_[target] = {{code, pcre2_code_free}, number};
  return absl::OkStatus();
}

absl::StatusOr<std::optional<int>> TargetMatcher::Find(const std::string& name,
                                                       const std::string& class_name) const {
  if (names_.contains(name)) return names_.at(name);
  if (name.size() > kMaxNameBytes) return Invalid("its name has over %d bytes", kMaxNameBytes);
  const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                pcre2_match_data_free);
  const std::shared_ptr<pcre2_match_context> context(pcre2_match_context_create(nullptr),
                                                     pcre2_match_context_free);
  int steps = 0;
  pcre2_set_callout(context.get(), CountStep, &steps);
  pcre2_set_heap_limit(context.get(), kMaxHeapKibibytes);
  for (const auto& [target, expression] : expressions_) {
    const int result = pcre2_match(expression.code.get(), reinterpret_cast<PCRE2_SPTR>(name.data()),
                                   name.size(), 0, 0, match.get(), context.get());
    if (result >= 0) return expression.number;
    if (result != PCRE2_ERROR_NOMATCH) {
      return Invalid("the target %s takes too long to match", Quoted(target));
    }
  }
  if (names_.contains(class_name)) return names_.at(class_name);
  return std::nullopt;
}

}  // namespace bitsift::checkpoint
