// What transformers cannot be the oracle for: the methods that its sandbox refuses, and the guards.
#include <map>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/sharing/interruption.h"
#include "base/status.h"
#include "server/text/jinja/template.h"
#include "tests/testing.h"

namespace bitsift::text::jinja {
namespace {

using Expectations = std::map<std::string, std::string>;

absl::StatusOr<std::string> Expand(std::string_view source) {
  ASSIGN_OR_RETURN(const Template parsed, Template::Parse(source));
  ASSIGN_OR_RETURN(const MarkedText output, parsed.Render({{"given", Value::List({})}}));
  return std::string(output.view());
}

void ExpectErrors(absl::StatusCode code, const Expectations& messages) {
  for (const auto& [source, message] : messages) {
    EXPECT_THAT(Expand(source), IsError(code, message)) << source;
  }
}

TEST(JinjaMutationTest, ChangesListsAndMappingsAsPythonDoes) {
  for (const auto& [source, expected] : Expectations{
           {"{% set l = [] %}{% for i in 'ab' %}{{ l.append(i) }}{% endfor %}{{ l }}",
            "NoneNone['a', 'b']"},
           {"{% set n = namespace(l=[1, 2, 3]) %}{{ n.l.pop(0) }}{{ n.l.pop() }}{{ n.l }}",
            "13[2]"},
           {"{% set l = [1] %}{% set _ = [l.insert(-9, 0), l.insert(9, 3), l.insert(-1, 2),"
            " l.extend('a')] %}{{ l }}",
            "[0, 1, 2, 3, 'a']"},
           {"{% set d = {'a': 1, 'b': 2} %}{% set _ = d.update({'a': 3}, c=4) %}"
            "{{ d.pop('b') }}{{ d.pop('b', 5) }}{{ d }}",
            "25{'a': 3, 'c': 4}"},
           {"{% set l = given.copy() %}{% set _ = l.append(1) %}{{ l }}{{ given }}", "[1][]"},
           {"{% for i in 'ab' %}{% set l = [] %}{% set _ = l.append(i) %}{{ l }}{% endfor %}",
            "['a']['b']"},
           {"{{ 'a/b'.split('/').pop() }}", "b"},
           {"{% set l = [] %}{% for i in range(99999) %}{% set _ = l.append(i) %}{% endfor %}"
            "{{ l | length }}",
            "99999"},
       }) {
    ASSERT_OK_AND_ASSIGN(const std::string output, Expand(source));
    EXPECT_EQ(output, expected) << source;
  }
}

TEST(JinjaMutationTest, RefusesAChangeThatAnotherHolderWouldMiss) {
  for (const char* source : {
           "{{ given.append(1) }}",
           "{% set a = [] %}{% set b = a %}{{ a.append(1) }}",
           "{% set a = [] %}{{ a.append([a]) }}",
           "{% set a = {} %}{{ a.update(b=a) }}",
           "{% set a = [1] %}{% for x in a %}{{ a.pop() }}{% endfor %}",
           "{% set a = {'b': []} %}{{ a.b.append(1) }}",
       }) {
    EXPECT_THAT(Expand(source), IsError(absl::StatusCode::kUnimplemented, "shared")) << source;
  }
}

TEST(JinjaGuardTest, CallerDoesNotOutliveItsTag) {
  const std::string keep =
      "{% set n = namespace() %}{% macro m() %}{% set n.f = caller %}{% endmacro %}"
      "{% for i in [1] %}{% call m() %}{{ i }}{% endcall %}{% endfor %}";
  EXPECT_THAT(Expand(absl::StrCat(keep, "{% set caller = n.f %}{{ caller() }}")),
              IsError(absl::StatusCode::kUnimplemented, "detached function 'caller'"));
}

TEST(JinjaGuardTest, NamesWhatIsWrong) {
  ExpectErrors(kInvalid,
               {
                   {"{{ [].pop() }}", "cannot pop item -1 from a list of 0"},
                   {"{{ {}.pop('a') }}", "did not find the key"},
                   {"{{ dict([[1]]) }}", "expected a pair"},
                   {"{{ '%s %s' % 1 }}", "no argument for a field"},
                   {"{{ '%s' % (1, 2) }}", "more arguments than fields"},
                   {"{{ '%(a' % {} }}", "not complete"},
                   {"{{ [1] | batch(0) }}", "at least 1"},
                   {"{{ 'a'.index('b') }}", "did not find"},
                   {"{% raw %}a{% endraw", "expected 'endraw'"},
                   {"{% call m %}{% endcall %}", "expected a call"},
                   {"{% filter abs %}\n{{ 1 }}{% endfilter %}", "line 1: expected a number"},
               });
}

TEST(JinjaGuardTest, LimitsStepsAndDepth) {
  ExpectErrors(
      kInvalid,
      {
          {"{% set l = [] %}{% for i in range(9999) %}{{ l.insert(0, i) }}{% endfor %}", "steps"},
          {"{% set l = range(9999) %}{% for i in range(9999) %}{{ l.pop(0) }}{% endfor %}",
           "steps"},
          {"{{ [1] | batch(9223372036854775807, 0) }}", "steps"},
          {"{{ ([[1] * 9999] * 9999) | sum(start=[]) }}", "steps"},
          {"{% set l = [[]] %}{% for i in range(999) %}{% set x = l.pop() %}"
           "{{ l.append([x]) }}{% endfor %}",
           "deep"},
          {"{% macro m() %}{% call m() %}{% endcall %}{% endmacro %}{{ m() }}", "deep"},
          {"{{ ('%(a)s' * 9999) % {'a': 'b' * 9999} }}", "bytes of text"},
      });
}

TEST(JinjaLoopTest, ASearchForEachItemIsNotQuadratic) {
  const std::string start = "{% for i in range(10000) %}{% set ns = namespace(done=false) %}";
  const std::string found =
      "{% set ns.done = true %}{% if j == 9998 %}{{ loop.length }}{% endif %}";
  for (const std::string& body : {"{% if not ns.done %}" + found + "{% endif %}",
                                  "{% if ns.done %}{% else %}" + found + "{% endif %}"}) {
    const std::string search = "{% for j in range(i - 1, -1, -1) %}" + body + "{% endfor %}";
    EXPECT_EQ(Expand(start + search + "{% endfor %}").value(), "9999");
  }
}

TEST(JinjaLoopTest, APassThatDoesNothingEndsNoLoopThatCouldStillAct) {
  for (const auto& [source, expected] : Expectations{
           {"{% for i in range(3) %}{% if i %}{{ i }}{% endif %}{% endfor %}", "12"},
           {"{% for i in range(3) %}{% if loop.last %}{{ i }}{% endif %}{% endfor %}", "2"},
           {"{% set l = [1, 0, 0] %}{% for i in range(3) %}{% if l.pop() %}{{ i }}{% endif %}"
            "{% endfor %}",
            "2"},
           {"{% for i in range(3) %}{% if false %}a{% endif %}{% else %}b{% endfor %}", ""},
           {"{% for i in range(7, 0, -3) %}{{ loop.previtem }}<{{ i }} {% endfor %}",
            "<7 7<4 4<1 "},
           {"{% for i in range(3, 2, 5) %}a{% else %}b{% endfor %}", "b"}}) {
    EXPECT_EQ(Expand(source).value(), expected) << source;
  }
}

TEST(JinjaGuardTest, StopsWhenInterrupted) {
  int checks = 0;
  const InterruptionScope scope([&checks] { return ++checks > 2; });
  EXPECT_THAT(Expand("{% for i in range(99999) %}{{ i }}{% endfor %}"),
              IsError(kInvalid, "interrupted"));
}

}  // namespace
}  // namespace bitsift::text::jinja
