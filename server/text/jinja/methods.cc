// The methods that read a list or a mapping, and the global functions.
#include <ctime>

#include "server/text/jinja/builtins.h"
#include "server/text/jinja/loops.h"
#include "server/text/jinja/values/operators.h"
#include "server/text/jinja/values/printing.h"

namespace bitsift::text::jinja {
namespace {

using Type = Value::Type;

Value CallListMethod(const Call& call) {
  const std::span<const Value> items = call.subject.items();
  if (call.name == "copy")
    return Slice(call.Alone(), Value::None(), Value::None(), Value::None(), call.budget);
  if (call.name != "index" && call.name != "count") Unsupported("list method", call.name);
  const auto [wanted] = call.Bind({{"value", {}}});
  int64_t count = 0;
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    if (!ApplyOperator("==", items[i], wanted, call.budget).is_true()) continue;
    if (call.name == "index") return Value::Int(i);
    ++count;
  }
  if (call.name == "index") Fail("'index' did not find the item");
  return Value::Int(count);
}

Value CallDictMethod(const Call& call) {
  const std::span<const Value> keys = call.subject.keys();
  const std::span<const Value> values = call.subject.values();
  if (call.name == "get") {
    const auto [key, fallback] = call.Bind({{"key", {}}, {"default", Value::None()}});
    const std::optional<size_t> position = Find(keys, key, call.budget);
    return position ? values[*position] : fallback;
  }
  if (call.name == "keys") return ToList(call.Alone(), call.budget);
  if (call.name == "copy") return MakeMapping({call.name, {}, {call.Alone()}, {}, call.budget});
  if (call.name != "values" && call.name != "items") Unsupported("mapping method", call.name);
  call.budget.SpendSteps(4 * call.Alone().keys().size());
  std::vector<Value> items;
  items.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    items.push_back(call.name == "values" ? values[i] : Value::Tuple({keys[i], values[i]}));
  }
  return Value::List(std::move(items));
}

Value Range(const Call& call) {
  const LoopItems range = LoopItems::Range(call);
  call.budget.SpendSteps(range.size());
  std::vector<Value> items;
  items.reserve(range.size());
  for (int64_t i = 0; i < range.size(); ++i) items.push_back(range.At(i));
  return Value::List(std::move(items));
}

Value FormatNow(const Call& call) {
  const auto [format] = call.Bind({{"format", {}}});
  call.budget.SpendBytes(format.view().size());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::string text(256, '\0');
  call.budget.SpendBytes(text.size());
  text.resize(std::strftime(text.data(), text.size(), std::string(format.view()).c_str(), &local));
  if (text.empty() && format.is_true()) Fail("the date is longer than 255 bytes");
  return Value::String(MarkedText(text, /*marked=*/!format.text().marks().empty()));
}

}  // namespace

Value CallMethod(const Call& call) {
  if (call.subject.is(Type::kString)) return CallStringMethod(call);
  if (call.subject.is(Type::kList)) return CallListMethod(call);
  if (call.subject.is(Type::kDict)) return CallDictMethod(call);
  Fail("cannot call '%.60s' on %s", call.name, call.subject.Describe());
}

std::optional<Value> FindMethod(const Value& object, const Value& name) {
  if (!object.is(Type::kDict) || !name.is(Type::kString)) return std::nullopt;
  for (const std::string_view method : {"get", "items", "keys", "values"}) {
    if (name.view() == method) return Value::Function(method);
  }
  return std::nullopt;
}

Value CallFunction(const Call& call) {
  const std::string_view name = call.subject.function_name();
  if (name == "dict") return MakeMapping(call);
  if (name == "range") return Range(call);
  if (name == "strftime_now") return FormatNow(call);
  if (name != "raise_exception") Unsupported("detached method", name);
  const auto [message] = call.Bind({{"message", {}}});
  const Value text = ToString(message, call.budget);
  Fail("%s", Slice(text, Value::None(), Value::Int(500), Value::None(), call.budget).view());
}

}  // namespace bitsift::text::jinja
