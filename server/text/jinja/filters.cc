// Filters and tests.
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/values/operators.h"
#include "server/text/jinja/values/printing.h"
#include "server/text/jinja/values/strings.h"

namespace bitsift::text::jinja {
namespace {

using Type = Value::Type;

// The value at a path such as "function.name".
Value Attribute(Value object, const Value& path, Budget& budget) {
  if (!path.is(Type::kString)) return Index(object, path, budget);
  for (const Value& key : Split(path.text(), ".", -1, budget)) object = Index(object, key, budget);
  return object;
}

// The call of the filter or test that argument `position` names, with the arguments after it.
Call Delegate(const Call& call, size_t position, const Value& subject) {
  call.budget.SpendSteps(call.positional.size() + call.named.size());
  const std::span<const Value> rest = std::span(call.positional).subspan(position + 1);
  return {call.positional[position].view(),
          subject,
          {rest.begin(), rest.end()},
          call.named,
          call.budget};
}

// select, reject, selectattr and rejectattr.
Value Select(const Call& call) {
  const size_t test_position = call.name.ends_with("attr") ? 1 : 0;
  if (call.positional.size() < test_position) Fail("'%s' needs an attribute", call.name);
  if (!call.subject.is_true()) return Value::List({});
  const Value all = ToList(call.subject, call.budget);
  call.budget.SpendSteps(all.items().size());
  std::vector<Value> kept;
  for (const Value& item : all.items()) {
    const Value tested =
        test_position == 0 ? item : Attribute(item, call.positional[0], call.budget);
    const bool passes = call.positional.size() > test_position
                            ? ApplyTest(Delegate(call, test_position, tested))
                            : tested.is_true();
    if (passes == call.name.starts_with("select")) kept.push_back(item);
  }
  return Value::List(std::move(kept));
}

Value Map(const Call& call) {
  if (!call.subject.is_true()) return Value::List({});
  const Value all = ToList(call.subject, call.budget);
  call.budget.SpendSteps(all.items().size());
  std::vector<Value> results;
  for (const Value& item : all.items()) {
    if (call.positional.empty()) {
      const auto [path, fallback] = call.Bind({{"attribute", {}}, {"default", {}}});
      const Value found = Attribute(item, path, call.budget);
      results.push_back(found.is(Type::kUndefined) ? fallback : found);
    } else {
      if (call.positional[0].view() == "map") Unsupported("filter", "map of map");
      results.push_back(ApplyFilter(Delegate(call, 0, item)));
    }
  }
  return Value::List(std::move(results));
}

Value Join(const Call& call) {
  const auto [separator] = call.Bind({{"d", {}}});
  const Value all = ToList(call.subject, call.budget);
  call.budget.SpendSteps(all.items().size());
  MarkedText text;
  for (size_t i = 0; i < all.items().size(); ++i) {
    if (i > 0) Print(separator, text, call.budget);
    Print(all.items()[i], text, call.budget);
  }
  return Value::String(std::move(text));
}

// The filter `tojson` as transformers defines it, which unlike Jinja's does not escape HTML.
Value AsJson(const Call& call) {
  const auto [ensure_ascii, indent, separators, sort_keys] = call.Bind(
      {{"ensure_ascii", {}}, {"indent", Value::None()}, {"separators", {}}, {"sort_keys", {}}});
  JsonStyle style{.ensure_ascii = ensure_ascii.is_true(), .sort_keys = sort_keys.is_true()};
  if (!indent.is(Type::kNone)) {
    style.indent = indent.integer();
    style.comma = MarkedText(",");
  }
  if (separators.is_true()) {
    style.comma = style.colon = MarkedText();
    call.budget.Append(style.comma, Index(separators, Value::Int(0), call.budget).text());
    call.budget.Append(style.colon, Index(separators, Value::Int(1), call.budget).text());
  }
  return ToJson(call.subject, style, call.budget);
}

Value Indent(const Call& call) {
  const auto [width, first, blank] =
      call.Bind({{"width", Value::Int(4)}, {"first", {}}, {"blank", {}}});
  Budget& budget = call.budget;
  const Value margin =
      width.is(Type::kString) ? width : ApplyOperator("*", Value::String(" "), width, budget);
  const std::vector<Value> lines = Split(call.subject.text(), "\n", -1, budget);
  MarkedText text;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) budget.Append(text, "\n", /*marked=*/!call.subject.text().marks().empty());
    if (i == 0 ? first.is_true() : blank.is_true() || lines[i].is_true()) {
      budget.Append(text, margin.text());
    }
    budget.Append(text, lines[i].text());
  }
  return Value::String(std::move(text));
}

Value Default(const Call& call) {
  const auto [fallback, if_false] =
      call.Bind({{"default_value", Value::String("")}, {"boolean", {}}});
  const bool missing =
      if_false.is_true() ? !call.subject.is_true() : call.subject.is(Type::kUndefined);
  return missing ? fallback : call.subject;
}

Value CallOnString(Call call, std::string_view method) {
  call.name = method;
  call.subject = ToString(call.subject, call.budget);
  return CallMethod(call);
}

// The operator that a test such as `equalto` stands for; empty for other tests.
std::string_view OperatorOf(std::string_view test) {
  if (test == "equalto" || test == "eq") return "==";
  if (test == "ne") return "!=";
  for (const std::string_view name : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
    if (test == name) return name;
  }
  return "";
}

// Of Python's objects only none, true and false have an identity that a template can rely on.
bool IsSame(const Call& call) {
  const auto [other] = call.Bind({{"other", {}}});
  if (!other.is(Type::kNone) && !other.is(Type::kBool)) Unsupported("operand of", call.name);
  return call.subject.is(other.type()) && call.subject.is_true() == other.is_true();
}

bool PassesPlainTest(std::string_view name, const Value& value) {
  if (name == "defined") return !value.is(Type::kUndefined);
  if (name == "undefined") return value.is(Type::kUndefined);
  if (name == "none") return value.is(Type::kNone);
  if (name == "boolean") return value.is(Type::kBool);
  if (name == "true") return value.is(Type::kBool) && value.is_true();
  if (name == "false") return value.is(Type::kBool) && !value.is_true();
  if (name == "integer") return value.is(Type::kInt);
  if (name == "float") return value.is(Type::kFloat);
  if (name == "number") return value.is_number();
  if (name == "even") return value.integer() % 2 == 0;
  if (name == "odd") return value.integer() % 2 != 0;
  if (name == "string") return value.is(Type::kString);
  if (name == "mapping") return value.is(Type::kDict);
  if (name == "iterable" || name == "sequence") {
    return value.is(Type::kString) || value.is(Type::kList) || value.is(Type::kDict) ||
           value.is(Type::kUndefined);
  }
  Unsupported("test", name);
}

}  // namespace

Value ApplyFilter(const Call& call) {
  const std::string_view name = call.name;
  Budget& budget = call.budget;
  if (name == "trim") return CallOnString(call, "strip");
  if (name == "lower" || name == "upper" || name == "capitalize" || name == "replace") {
    return CallOnString(call, name);
  }
  if (name == "string") return ToString(call.Alone(), budget);
  if (name == "safe") return ToString(call.Alone(), budget).AsSafe();
  if (name == "indent") return Indent(call);
  if (name == "length" || name == "count") return Value::Int(Length(call.Alone(), budget));
  if (name == "list") return ToList(call.Alone(), budget);
  if (name == "first") return Index(ToList(call.Alone(), budget), Value::Int(0), budget);
  if (name == "last") return Index(ToList(call.Alone(), budget), Value::Int(-1), budget);
  if (name == "reverse") {
    return Slice(call.Alone(), Value::None(), Value::None(), Value::Int(-1), budget);
  }
  if (name == "items")
    return call.subject.is(Type::kUndefined) ? Value::List({}) : CallMethod(call);
  if (name == "default" || name == "d") return Default(call);
  if (name == "dictsort") return DictSort(call);
  if (name == "min" || name == "max") return Extreme(call);
  if (name == "unique") return Unique(call);
  if (name == "int") return ToInt(call);
  if (name == "float") return ToFloat(call);
  if (name == "join") return Join(call);
  if (name == "map") return Map(call);
  if (name == "tojson") return AsJson(call);
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr") {
    return Select(call);
  }
  Unsupported("filter", name);
}

bool ApplyTest(const Call& call) {
  const std::string_view name = call.name;
  if (const std::string_view symbol = OperatorOf(name); !symbol.empty()) {
    const auto [other] = call.Bind({{"other", {}}});
    return ApplyOperator(symbol, call.subject, other, call.budget).is_true();
  }
  if (name == "sameas") return IsSame(call);
  const bool passes = PassesPlainTest(name, call.subject);
  call.ExpectNoArguments();
  return passes;
}

}  // namespace bitsift::text::jinja
