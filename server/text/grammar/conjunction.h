// The constraints that several schemas put on one value together.
#pragma once

#include <string_view>
#include <vector>

#include "server/text/grammar/schema.h"

namespace bitsift::text::grammar {

// A set of schemas, closed under allOf and $ref. An empty set accepts any value. Work is charged to
// the builder, and results mean nothing once the builder has failed.
class Conjunction {
 public:
  struct Property {
    std::string_view name;
    bool required = false;
  };

  explicit Conjunction(Builder& builder) : builder_(&builder) {}

  void Add(const Schema* schema);
  const std::vector<const Schema*>& parts() const { return parts_; }

  // FindChoice gives a part that is an anyOf or oneOf, or null. Choose gives a copy of this set
  // with `option` in the place of that part.
  const Schema* FindChoice() const;
  Conjunction Choose(const Schema& choice, const Schema* option) const;

  // The intersections of the parts' constraints. These and the methods below ignore anyOf and
  // oneOf.
  unsigned Types() const;
  NumberRange Numbers() const;
  CountRange Tightest(CountRange Schema::* counts) const;
  // The values that `enum` and `const` allow, less those of a wrong type or size. Nothing if no
  // part has either keyword.
  std::optional<std::vector<const OrderedJson*>> Values() const;
  // The declared properties in order, and then the names that are only in `required`.
  std::vector<Property> Properties() const;
  Conjunction OfProperty(std::optional<std::string_view> name) const;  // nullopt: any undeclared
  Conjunction OfItem(int64_t index) const;

  // Whether no value can meet both sets. Conservative: false if a simple test cannot tell.
  bool Excludes(const Conjunction& other) const;

 private:
  bool ExcludesByValue(const Conjunction& other) const;

  Builder* builder_;
  std::vector<const Schema*> parts_;
};

}  // namespace bitsift::text::grammar
