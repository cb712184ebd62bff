// What several schemas ask of one value together.
#pragma once

#include <string_view>
#include <vector>

#include "server/text/grammar/schema.h"

namespace bitsift::grammar {

// A set of schemas, with all that they bring in through allOf and $ref. An empty one takes any
// value. Work is charged to the builder, and answers mean nothing once that has failed.
class Conjunction {
 public:
  struct Property {
    std::string_view name;
    bool required = false;
  };

  explicit Conjunction(Builder& builder) : builder_(&builder) {}

  void Add(const Schema* schema);
  const std::vector<const Schema*>& parts() const { return parts_; }

  // A part that has options, or null; and the same set with one of those in its place.
  const Schema* FindChoice() const;
  Conjunction Choose(const Schema& choice, const Schema* option) const;

  // These leave out what choices ask.
  unsigned Types() const;
  NumberRange Numbers() const;
  CountRange Tightest(CountRange Schema::* counts) const;
  // If it is limited to a list. Those of a wrong type or size are left out.
  std::optional<std::vector<const OrderedJson*>> Values() const;
  // In the order in which they are declared, and then those that are only required.
  std::vector<Property> Properties() const;
  Conjunction OfProperty(std::optional<std::string_view> name) const;  // or of undeclared ones
  Conjunction OfItem(int64_t index) const;

  // Whether it is plain that no value meets both.
  bool Excludes(const Conjunction& other) const;

 private:
  bool ExcludesByValue(const Conjunction& other) const;

  Builder* builder_;
  std::vector<const Schema*> parts_;
};

}  // namespace bitsift::grammar
