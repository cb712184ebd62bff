// The methods of strings and mappings, and the global functions.
#include <ctime>

#include "server/text/jinja/builtins.h"
#include "server/text/jinja/values/operators.h"
#include "server/text/jinja/values/printing.h"
#include "server/text/jinja/values/strings.h"

namespace bitsift::text::jinja {
namespace {

using Type = Value::Type;

std::optional<std::string_view> ViewOrNone(const Value& value, Budget& budget) {
  if (value.is(Type::kNone)) return std::nullopt;
  budget.SpendBytes(value.view().size());
  return value.view();
}

Value Strip(const Call& call, Sides sides) {
  const auto [characters] = call.Bind({{"chars", Value::None()}});
  const MarkedText& text = call.subject.text();
  const ByteRange range = Stripped(text.view(), sides, ViewOrNone(characters, call.budget));
  return range.size() == text.size() ? call.subject : Substring(text, range, call.budget);
}

Value HasAffix(const Call& call) {
  const auto [wanted] = call.Bind({{"affix", {}}});
  const std::string_view text = call.subject.view();
  const auto matches = [&](const Value& affix) {
    call.budget.SpendBytes(affix.view().size() + 1);
    return call.name == "startswith" ? text.starts_with(affix.view())
                                     : text.ends_with(affix.view());
  };
  return Value::Bool(wanted.is(Type::kList) ? std::ranges::any_of(wanted.items(), matches)
                                            : matches(wanted));
}

Value CallStringMethod(const Call& call) {
  const std::string_view name = call.name;
  const MarkedText& text = call.subject.text();
  Budget& budget = call.budget;
  if (name == "startswith" || name == "endswith") return HasAffix(call);
  budget.SpendBytes(text.size());
  if (name == "strip") return Strip(call, Sides::kBoth);
  if (name == "lstrip") return Strip(call, Sides::kLeft);
  if (name == "rstrip") return Strip(call, Sides::kRight);
  if (name == "lower") return ChangeCase(call.Alone().text(), Case::kLower, budget);
  if (name == "upper") return ChangeCase(call.Alone().text(), Case::kUpper, budget);
  if (name == "capitalize") return ChangeCase(call.Alone().text(), Case::kCapitalized, budget);
  if (name == "title") return ChangeCase(call.Alone().text(), Case::kTitle, budget);
  if (name == "format") return Format(call);
  if (name == "split") {
    const auto [separator, most] =
        call.Bind({{"sep", Value::None()}, {"maxsplit", Value::Int(-1)}});
    return Value::List(Split(text, ViewOrNone(separator, budget), most.integer(), budget));
  }
  if (name == "replace") {
    const auto [from, to, most] = call.Bind({{"old", {}}, {"new", {}}, {"count", Value::Int(-1)}});
    return Replace(text, from.view(), to.text(), most.integer(), budget);
  }
  if (name == "join") {
    const auto [items] = call.Bind({{"iterable", {}}});
    return ApplyFilter({"join", items, {call.subject}, {}, budget});
  }
  Unsupported("string method", name);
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
  if (call.name != "values" && call.name != "items") Unsupported("mapping method", call.name);
  call.budget.SpendSteps(4 * call.Alone().keys().size());
  std::vector<Value> items;
  items.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    items.push_back(call.name == "values" ? values[i] : Value::List({keys[i], values[i]}));
  }
  return Value::List(std::move(items));
}

Value Range(const Call& call) {
  auto [start, stop, step] = call.Bind({{"start", {}}, {"stop", {}}, {"step", Value::Int(1)}});
  if (call.positional.size() == 1) stop = std::exchange(start, Value::Int(0));
  if (step.integer() == 0) Fail("the step of a range is 0");
  std::vector<Value> items;
  for (__int128 i = start.integer(); step.integer() > 0 ? i < stop.integer() : i > stop.integer();
       i += step.integer()) {
    call.budget.SpendSteps(1);
    items.push_back(Value::Int(static_cast<int64_t>(i)));
  }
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
  if (name == "range") return Range(call);
  if (name == "strftime_now") return FormatNow(call);
  if (name != "raise_exception") Unsupported("detached method", name);
  const auto [message] = call.Bind({{"message", {}}});
  const Value text = ToString(message, call.budget);
  Fail("%s", Slice(text, Value::None(), Value::Int(500), Value::None(), call.budget).view());
}

}  // namespace bitsift::text::jinja
