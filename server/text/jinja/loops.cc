#include "server/text/jinja/loops.h"

#include <algorithm>

namespace bitsift::text::jinja {

LoopItems LoopItems::Range(const Call& call) {
  auto [start, stop, step] = call.Bind({{"start", {}}, {"stop", {}}, {"step", Value::Int(1)}});
  if (call.positional.size() == 1) stop = std::exchange(start, Value::Int(0));
  LoopItems items;
  items.step_ = step.integer();
  if (items.step_ == 0) Fail("the step of a range is 0");
  items.start_ = start.integer();
  const __int128 span = __int128{stop.integer()} - items.start_;
  const __int128 count = (span + items.step_ - (items.step_ > 0 ? 1 : -1)) / items.step_;
  if (count > static_cast<__int128>(kMaxSteps)) call.budget.SpendSteps(SIZE_MAX);
  items.size_ = static_cast<int64_t>(std::max<__int128>(count, 0));
  return items;
}

Value LoopItems::At(int64_t index) const {
  if (index < 0 || index >= size_) return {};
  if (step_ == 0) return list_.items()[index];
  return Value::Int(static_cast<int64_t>(start_ + __int128{index} * step_));
}

bool IsLoopInvariant(const Expression& expression, const Statement& loop) {
  using Kind = Expression::Kind;
  switch (expression.kind) {
    case Kind::kLiteral: return true;
    case Kind::kVariable:
      return expression.name != "loop" && std::ranges::count(loop.names, expression.name) == 0;
    case Kind::kIndex:
    case Kind::kNot:
    case Kind::kAnd:
    case Kind::kOr:
      return std::ranges::all_of(expression.operands, [&loop](const Expression& operand) {
        return IsLoopInvariant(operand, loop);
      });
    default: return false;
  }
}

}  // namespace bitsift::text::jinja
