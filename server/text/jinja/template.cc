#include "server/text/jinja/template.h"

#include <deque>

#include "base/utf8.h"
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/loops.h"
#include "server/text/jinja/parser/parser.h"
#include "server/text/jinja/values/limits.h"
#include "server/text/jinja/values/operators.h"
#include "server/text/jinja/values/printing.h"

namespace bitsift::text::jinja {
namespace {

using Type = Value::Type;

// Each iteration of a loop and each call of a macro has its own scope, and `set` writes to the
// innermost.
struct Scope {
  Scope* parent = nullptr;
  Variables variables;
  // In a macro that a `call` tag has called: that tag, and the scope around it.
  const Statement* caller = nullptr;
  Scope* caller_scope = nullptr;
};

// How a block ended.
enum class Flow { kNormal, kBreak, kContinue };

// Runs a template by walking its syntax tree. Keeps `line` at the current statement, for errors.
class Renderer {
 public:
  // `variables` must outlive the renderer. They then count as shared, so no template changes them.
  Renderer(const Variables& variables, int& line) : globals_{nullptr, variables}, line_(line) {
    for (const char* name : kFunctionNames) globals_.variables.emplace(name, Value::Function(name));
    for (const char* key : {"index", "index0", "first", "last", "length", "revindex", "revindex0",
                            "previtem", "nextitem"}) {
      loop_keys_.push_back(Value::String(key));
    }
  }

  MarkedText Render(const Block& block) {
    MarkedText output;
    Run(block, globals_, output);
    return output;
  }

 private:
  Flow Run(const Block& block, Scope& scope, MarkedText& output) {
    const Nesting nesting(depth_);
    for (const Statement& statement : block) {
      budget_.SpendSteps(1);
      line_ = statement.line;
      if (const Flow flow = Run(statement, scope, output); flow != Flow::kNormal) return flow;
    }
    return Flow::kNormal;
  }

  Flow Run(const Statement& statement, Scope& scope, MarkedText& output) {
    using Kind = Statement::Kind;
    switch (statement.kind) {
      case Kind::kOutput: Print(Evaluate(statement.expressions[0], scope), output, budget_); break;
      case Kind::kIf: return RunIf(statement, scope, output);
      case Kind::kFor: RunFor(statement, scope, output); break;
      case Kind::kSet: RunSet(statement, scope); break;
      case Kind::kMacro: Assign(statement.name, Value::Macro(&statement), scope.variables); break;
      case Kind::kCall: Print(CallWithCaller(statement, scope), output, budget_); break;
      case Kind::kScope: Print(FilteredOutput(statement, scope), output, budget_); break;
      case Kind::kWith: return RunWith(statement, scope, output);
      case Kind::kBreak: return Flow::kBreak;
      case Kind::kContinue: return Flow::kContinue;
    }
    return Flow::kNormal;
  }

  Value Capture(const Block& block, Scope scope) {
    MarkedText output;
    Run(block, scope, output);
    return Value::String(std::move(output));
  }

  Value FilteredOutput(const Statement& statement, Scope& scope) {
    Value output = Capture(statement.blocks[0], {&scope});
    if (statement.expressions.empty()) return output;
    line_ = statement.line;
    Scope filters{&scope};
    Assign(kBlockOutput, std::move(output), filters.variables);
    return Evaluate(statement.expressions[0], filters);
  }

  Flow RunWith(const Statement& with, Scope& scope, MarkedText& output) {
    Scope inner{&scope};
    for (size_t i = 0; i < with.names.size(); ++i) {
      Assign(with.names[i], Evaluate(with.expressions[i], scope), inner.variables);
    }
    return Run(with.blocks[0], inner, output);
  }

  Flow RunIf(const Statement& statement, Scope& scope, MarkedText& output) {
    for (size_t i = 0; i < statement.blocks.size(); ++i) {
      const bool is_else = i == statement.expressions.size();
      if (is_else || Evaluate(statement.expressions[i], scope).is_true()) {
        return Run(statement.blocks[i], scope, output);
      }
    }
    return Flow::kNormal;
  }

  void RunFor(const Statement& loop, Scope& scope, MarkedText& output) {
    const LoopItems items = ItemsOf(loop, scope);
    for (int64_t i = 0; i < items.size() && !WouldOnlyIdle(loop, scope); ++i) {
      Scope pass{&scope};
      Unpack(loop.names, items.At(i), pass.variables);
      Assign("loop", LoopVariable(items, i), pass.variables);
      if (Run(loop.blocks[0], pass, output) == Flow::kBreak) break;
    }
    if (items.size() == 0 && loop.blocks.size() > 1) {
      Print(Capture(loop.blocks[1], {&scope}), output, budget_);
    }
  }

  // Whether the body is one `if` that does nothing, whatever the item. Then no later pass would.
  bool WouldOnlyIdle(const Statement& loop, Scope& scope) {
    const Block& body = loop.blocks[0];
    if (loop.names.size() != 1 || body.size() != 1 || body[0].kind != Statement::Kind::kIf)
      return false;
    const Statement& choice = body[0];
    line_ = choice.line;
    for (size_t i = 0; i < choice.blocks.size(); ++i) {
      const bool is_else = i == choice.expressions.size();
      if (!is_else && !IsLoopInvariant(choice.expressions[i], loop)) return false;
      if (is_else || Evaluate(choice.expressions[i], scope).is_true())
        return choice.blocks[i].empty();
    }
    return true;
  }

  LoopItems ItemsOf(const Statement& loop, Scope& scope) {
    const Expression& source = loop.expressions[0];
    Value all;
    if (source.kind == Expression::Kind::kCall && loop.expressions.size() == 1) {
      const Call call = MakeCall(source, scope);
      if (call.subject.is(Type::kFunction) && call.subject.function_name() == "range")
        return LoopItems::Range(call);
      all = Invoke(call, scope);
    } else {
      all = Evaluate(source, scope);
    }
    all = ToList(all, budget_);
    if (loop.expressions.size() == 1) return LoopItems(std::move(all));
    std::vector<Value> kept;
    Scope trial{&scope};
    for (const Value& item : all.items()) {
      Unpack(loop.names, item, trial.variables);
      if (Evaluate(loop.expressions[1], trial).is_true()) kept.push_back(item);
    }
    return LoopItems(Value::List(std::move(kept)));
  }

  Value LoopVariable(const LoopItems& items, int64_t i) {
    budget_.SpendSteps(loop_keys_.size());
    const int64_t size = items.size();
    return Value::Dict(loop_keys_,
                       {Value::Int(i + 1), Value::Int(i), Value::Bool(i == 0),
                        Value::Bool(i + 1 == size), Value::Int(size), Value::Int(size - i),
                        Value::Int(size - i - 1), items.At(i - 1), items.At(i + 1)});
  }

  void RunSet(const Statement& set, Scope& scope) {
    const Value value =
        set.blocks.empty() ? Evaluate(set.expressions[0], scope) : FilteredOutput(set, scope);
    Unpack(set.names, value,
           set.name.empty() ? scope.variables : LookUp(set.name, scope).members());
  }

  void Unpack(std::span<const std::string> names, const Value& value, Variables& variables) {
    if (names.size() == 1) return Assign(names[0], value, variables);
    const Value parts = ToList(value, budget_);
    if (parts.items().size() != names.size()) {
      Fail("expected %d values to unpack, got %d", names.size(), parts.items().size());
    }
    for (size_t i = 0; i < names.size(); ++i) Assign(names[i], parts.items()[i], variables);
  }

  void Assign(std::string_view name, Value value, Variables& variables) {
    budget_.SpendSteps(1);
    budget_.SpendBytes(name.size());
    variables.insert_or_assign(std::string(name), std::move(value));
  }

  Value* FindVariable(std::string_view name, Scope& innermost) {
    for (Scope* scope = &innermost; scope != nullptr; scope = scope->parent) {
      budget_.SpendBytes(name.size());
      const auto found = scope->variables.find(name);
      if (found != scope->variables.end()) return &found->second;
    }
    return nullptr;
  }

  Value LookUp(std::string_view name, Scope& scope) {
    const Value* found = FindVariable(name, scope);
    return found != nullptr ? *found : Value::Undefined(name);
  }

  Value Evaluate(const Expression& expression, Scope& scope) {
    using Kind = Expression::Kind;
    const Nesting nesting(depth_);
    budget_.SpendSteps(1);
    const auto operand = [&](size_t i) { return Evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case Kind::kLiteral: return expression.literal;
      case Kind::kVariable: return LookUp(expression.name, scope);
      case Kind::kNot: return Value::Bool(!operand(0).is_true());
      case Kind::kConditional: return operand(operand(1).is_true() ? 0 : 2);
      case Kind::kAnd:
      case Kind::kOr: {
        const Value left = operand(0);
        return left.is_true() == (expression.kind == Kind::kOr) ? left : operand(1);
      }
      case Kind::kChain: return Value::Bool(ChainHolds(expression, scope));
      case Kind::kFilter: return ApplyFilter(MakeCall(expression, scope));
      case Kind::kTest: return Value::Bool(ApplyTest(MakeCall(expression, scope)));
      case Kind::kMethod: return RunMethod(expression, scope);
      case Kind::kCall: return Invoke(MakeCall(expression, scope), scope);
      default: return Combine(expression, scope);
    }
  }

  bool ChainHolds(const Expression& chain, Scope& scope) {
    Value left = Evaluate(chain.operands[0], scope);
    for (const Expression& operand : std::span(chain.operands).subspan(1)) {
      Value right = Evaluate(operand, scope);
      if (!ApplyOperator(operand.keyword, left, right, budget_).is_true()) return false;
      left = std::move(right);
    }
    return true;
  }

  // Evaluates the kinds of expression that need all their operands, and never short-circuit.
  Value Combine(const Expression& expression, Scope& scope) {
    using Kind = Expression::Kind;
    std::vector<Value> values;
    values.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands)
      values.push_back(Evaluate(operand, scope));
    switch (expression.kind) {
      case Kind::kList: return Value::List(std::move(values));
      case Kind::kTuple: return Value::Tuple(std::move(values));
      case Kind::kDict: return MakeDict(values);
      case Kind::kSlice: return Slice(values[0], values[1], values[2], values[3], budget_);
      case Kind::kOperator: return ApplyOperator(expression.name, values[0], values[1], budget_);
      default: return Member(values[0], values[1], expression.name);
    }
  }

  // `a.b` prefers a method to a key, and `a['b']`, which has no `name`, a key to a method. The
  // difference matters for JSON Schemas, which have the key "items".
  Value Member(const Value& object, const Value& key, std::string_view name) {
    const Value found = Index(object, key, budget_);
    const bool missing = found.is(Type::kUndefined);
    const std::optional<Value> method = FindMethod(object, key);
    if (method && (missing || !name.empty())) return *method;
    return missing ? Value::Undefined(name) : found;
  }

  Value MakeDict(std::span<const Value> keys_and_values) {
    Value mapping = Value::Dict({}, {});
    for (size_t i = 0; i < keys_and_values.size(); i += 2) {
      SetItem(mapping, keys_and_values[i], keys_and_values[i + 1], budget_);
    }
    return mapping;
  }

  Call MakeCall(const Expression& expression, Scope& scope) {
    Call call{expression.name, Evaluate(expression.operands[0], scope), {}, {}, budget_};
    if (call.name.empty()) call.name = expression.operands[0].name;
    for (const Expression& argument : std::span(expression.operands).subspan(1)) {
      if (argument.keyword.empty()) {
        call.positional.push_back(Evaluate(argument, scope));
      } else {
        call.named.emplace_back(argument.keyword, Evaluate(argument, scope));
      }
    }
    return call;
  }

  Value RunMethod(const Expression& expression, Scope& scope) {
    Call call = MakeCall(expression, scope);
    if (!IsMutation(call)) return CallMethod(call);
    Value* holder = FindHolder(expression.operands[0], scope);
    // The call's own copy would make the holder's count as shared.
    if (holder != nullptr) call.subject = Value();
    return Mutate(holder != nullptr ? *holder : call.subject, call);
  }

  // The variable, or the member of a namespace, that an expression names. Null for any other.
  Value* FindHolder(const Expression& expression, Scope& scope) {
    using Kind = Expression::Kind;
    if (expression.kind == Kind::kVariable) return FindVariable(expression.name, scope);
    if (expression.kind != Kind::kIndex || expression.name.empty()) return nullptr;
    const Value* object = FindHolder(expression.operands[0], scope);
    if (object == nullptr || !object->is(Type::kNamespace)) return nullptr;
    const auto member = object->members().find(expression.name);
    return member == object->members().end() ? nullptr : &member->second;
  }

  Value Invoke(const Call& call, Scope& scope) {
    if (call.subject.is(Type::kUndefined)) Unsupported("function", call.name);
    if (call.subject.is(Type::kMacro)) return CallMacro(call.subject.macro(), call, {&globals_});
    if (call.subject.function_name() == "caller") return CallCaller(call, scope);
    if (call.subject.function_name() != "namespace") return CallFunction(call);
    const Value mapping = MakeMapping(call);
    Variables& members = namespaces_.emplace_back();
    for (size_t i = 0; i < mapping.keys().size(); ++i) {
      Assign(mapping.keys()[i].view(), mapping.values()[i], members);
    }
    return Value::Namespace(&members);
  }

  Value CallWithCaller(const Statement& tag, Scope& scope) {
    const Call call = MakeCall(tag.expressions.back(), scope);
    return CallMacro(call.subject.macro(), call, {&globals_, {}, &tag, &scope});
  }

  // The value `caller` does not point to the tag's scope, since a namespace could keep the value
  // for longer than the scope lives. So it works only under its own name, in its own macro.
  Value CallCaller(const Call& call, Scope& innermost) {
    const Scope* scope = &innermost;
    while (scope != nullptr && scope->caller == nullptr) scope = scope->parent;
    if (scope == nullptr || call.name != "caller") Unsupported("detached function", "caller");
    return CallMacro(*scope->caller, call, {scope->caller_scope});
  }

  Value CallMacro(const Statement& macro, const Call& call, Scope scope) {
    if (call.positional.size() > macro.names.size()) {
      Fail("'%.60s' takes %d arguments, got %d", macro.name, macro.names.size(),
           call.positional.size());
    }
    for (const auto& [name, value] : call.named) Assign(name, value, scope.variables);
    for (size_t i = 0; i < macro.names.size(); ++i) {
      if (i < call.positional.size()) {
        Assign(macro.names[i], call.positional[i], scope.variables);
      } else if (!scope.variables.contains(macro.names[i])) {
        Assign(macro.names[i], Evaluate(macro.expressions[i], scope), scope.variables);
      }
    }
    if (scope.variables.size() > macro.names.size()) {
      Fail("'%.60s' got an argument that it does not take", macro.name);
    }
    if (scope.caller != nullptr) Assign("caller", Value::Function("caller"), scope.variables);
    const int caller_line = line_;
    Value output = Capture(macro.blocks[0], std::move(scope));
    line_ = caller_line;
    return output;
  }

  Scope globals_;
  // Owns the members of every namespace. Values only point here, so that a namespace which contains
  // itself is still freed.
  std::deque<Variables> namespaces_;
  std::vector<Value> loop_keys_;
  Budget budget_;
  int depth_ = 0;
  int& line_;
};

absl::Status AtLine(const Error& error, int line) {
  return {error.status.code(),
          WholeCharacters(absl::StrFormat("line %d: %s", line, error.status.message()))};
}

}  // namespace

absl::StatusOr<Template> Template::Parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    return Invalid("expected at most %d bytes, got %d", kMaxSourceBytes, source.size());
  }
  if (const std::optional<size_t> offset = FindInvalidUtf8(source)) {
    return Invalid("not valid UTF-8 at byte %d", *offset);
  }
  int line = 1;
  try {
    const std::vector<Token> tokens = Lex(source, line);
    TokenReader reader(tokens, line);
    return Template(std::make_shared<const Block>(ParseStatements(reader)));
  } catch (const Error& error) {
    return AtLine(error, line);
  }
}

absl::StatusOr<MarkedText> Template::Render(const Variables& variables) const {
  int line = 1;
  try {
    return Renderer(variables, line).Render(*statements_);
  } catch (const Error& error) {
    return AtLine(error, line);
  }
}

}  // namespace bitsift::text::jinja
