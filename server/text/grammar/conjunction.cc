#include "server/text/grammar/conjunction.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

namespace bitsift::text::grammar {
namespace {

// Comparing is far cheaper than making a node.
constexpr int64_t kComparisonsInAStep = 16;

// An upper bound on the comparisons that it takes to tell `value` from another value.
int64_t SizeOf(const OrderedJson& value) {
  int64_t size = 1;
  if (value.is_string()) return size + std::ssize(value.get_ref<const std::string&>()) / 16;
  if (!value.is_structured()) return size;
  for (const auto& [key, member] : value.items()) size += std::ssize(key) / 16 + SizeOf(member);
  return size;
}

bool HasValue(Builder& builder, const std::vector<const OrderedJson*>& list,
              const OrderedJson& value) {
  return builder.Spend(1 + (1 + std::ssize(list)) * SizeOf(value) / kComparisonsInAStep) &&
         std::ranges::any_of(list, [&](const OrderedJson* one) { return *one == value; });
}

int64_t CountCharacters(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

void Conjunction::Add(const Schema* schema) {
  if (schema == nullptr || !builder_->Spend(1 + std::ssize(parts_) / kComparisonsInAStep)) return;
  if (std::ranges::count(parts_, schema) > 0) return;
  parts_.push_back(schema);
  for (const Schema* part : schema->all_of) Add(part);
}

const Schema* Conjunction::FindChoice() const {
  const auto found =
      std::ranges::find_if(parts_, [](const Schema* part) { return !part->options.empty(); });
  return found == parts_.end() ? nullptr : *found;
}

Conjunction Conjunction::Choose(const Schema& choice, const Schema* option) const {
  Conjunction chosen = *this;
  builder_->Spend(std::ssize(parts_));
  std::erase(chosen.parts_, &choice);
  chosen.Add(option);
  return chosen;
}

unsigned Conjunction::Types() const {
  unsigned types = kAnyType;
  for (const Schema* part : parts_) types &= part->types;
  return types;
}

NumberRange Conjunction::Numbers() const {
  NumberRange range;
  for (const Schema* part : parts_) {
    range = {std::max(range.least, part->numbers.least), std::min(range.most, part->numbers.most)};
  }
  return range;
}

CountRange Conjunction::Tightest(CountRange Schema::* counts) const {
  CountRange tightest;
  for (const Schema* part : parts_) {
    tightest = {std::max(tightest.least, (part->*counts).least),
                std::min(tightest.most, (part->*counts).most)};
  }
  return tightest;
}

std::optional<std::vector<const OrderedJson*>> Conjunction::Values() const {
  std::optional<std::vector<const OrderedJson*>> values;
  for (const Schema* part : parts_) {
    if (!part->values || !builder_->Spend(std::ssize(*part->values))) continue;
    if (!values) {
      values = part->values;
      continue;
    }
    std::erase_if(*values, [&](const auto* one) {
      return !builder_->ok() || !HasValue(*builder_, *part->values, *one);
    });
  }
  if (!values) return std::nullopt;
  const auto within = [](const auto& bounds, auto size) {
    return bounds.least <= size && size <= bounds.most;
  };
  std::erase_if(*values,
                [&, types = Types(), numbers = Numbers(), length = Tightest(&Schema::length),
                 items = Tightest(&Schema::item_count)](const OrderedJson* value) {
                  if ((TypeOf(*value) & types) == 0) return true;
                  if (value->is_string() && !builder_->Spend(SizeOf(*value) / kComparisonsInAStep))
                    return true;
                  if (value->is_number()) return !within(numbers, value->get<long double>());
                  if (value->is_array()) return !within(items, std::ssize(*value));
                  return value->is_string() &&
                         !within(length, CountCharacters(value->get_ref<const std::string&>()));
                });
  return values;
}

std::vector<Conjunction::Property> Conjunction::Properties() const {
  std::vector<Property> properties;
  std::map<std::string_view, size_t> indexes;
  const auto find = [&](std::string_view name) -> Property& {
    builder_->Spend();
    const auto [entry, is_new] = indexes.emplace(name, properties.size());
    return is_new ? properties.emplace_back(Property{name}) : properties[entry->second];
  };
  for (const Schema* part : parts_) {
    for (const auto& [name, schema] : part->properties) find(name);
  }
  for (const Schema* part : parts_) {
    for (const std::string_view name : part->required) find(name).required = true;
  }
  return properties;
}

Conjunction Conjunction::OfProperty(std::optional<std::string_view> name) const {
  Conjunction member(*builder_);
  for (const Schema* part : parts_) {
    if (!builder_->Spend(1 + std::ssize(part->properties) / kComparisonsInAStep)) break;
    const auto declared = std::ranges::find_if(
        part->properties, [&](const auto& property) { return property.first == name; });
    member.Add(declared != part->properties.end() ? declared->second : part->additional_properties);
  }
  return member;
}

Conjunction Conjunction::OfItem(int64_t index) const {
  Conjunction item(*builder_);
  builder_->Spend(std::ssize(parts_));
  for (const Schema* part : parts_) {
    item.Add(index < std::ssize(part->prefix_items) ? part->prefix_items[index] : part->items);
  }
  return item;
}

bool Conjunction::Excludes(const Conjunction& other) const {
  if (ExcludesByValue(other)) return true;
  if ((Types() & other.Types()) != kObject) return false;
  return std::ranges::any_of(Properties(), [&](const Property& property) {
    return property.required &&
           OfProperty(property.name).ExcludesByValue(other.OfProperty(property.name));
  });
}

bool Conjunction::ExcludesByValue(const Conjunction& other) const {
  Conjunction both = *this;
  builder_->Spend(std::ssize(parts_));
  for (const Schema* part : other.parts_) both.Add(part);
  const auto values = both.Values();
  return both.Types() == 0 || (values && values->empty());
}

}  // namespace bitsift::text::grammar
