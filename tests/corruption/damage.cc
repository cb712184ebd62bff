#include "tests/corruption/damage.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "kernels/random.h"

namespace bitsift {
namespace {

using Document = nlohmann::ordered_json;

constexpr std::array<uint64_t, 16> kEdges = {
    0,   1,   2,       3,          7,          9,          31,         32,
    255, 256, 1 << 20, 0x7FFFFFFF, 0xFFFFFFFF, 1ULL << 32, 1ULL << 62, ~0ULL};

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}

  size_t Below(size_t count) { return RandomBits(seed_, throws_++) % count; }
  auto& Among(auto& items) { return items[Below(items.size())]; }

  // As often among the first hundred as among the next ten thousand, since headers come first.
  size_t Early(size_t count) {
    return static_cast<size_t>(std::pow(count + 1, RandomUnit(seed_, throws_++)) - 1) % count;
  }

 private:
  uint64_t seed_;
  uint64_t throws_ = 0;
};

// Just after a name, which is where a binary header has types, sizes and values.
size_t AfterAName(const std::string& contents, Dice& dice) {
  constexpr size_t kHeaderBytes = 20'000;
  size_t place = dice.Below(std::min(contents.size(), kHeaderBytes));
  const auto in_name = [&](size_t i) { return absl::ascii_islower(contents[i]); };
  while (place + 2 < contents.size() &&
         !(contents[place] == '.' && in_name(place + 1) && in_name(place + 2)))
    ++place;
  while (place < contents.size() && absl::ascii_isgraph(contents[place])) ++place;
  return std::min(place + 4 * dice.Below(7), contents.size() - 1);
}

std::string DamageBytes(std::string& contents, Dice& dice) {
  const size_t aim = dice.Below(4);
  const size_t place = aim == 0   ? dice.Below(contents.size())
                       : aim == 1 ? dice.Early(contents.size())
                                  : AfterAName(contents, dice);
  const size_t room = contents.size() - place;
  switch (dice.Below(8)) {
    case 0: contents.resize(place); return absl::StrFormat("cut off at %d", place);
    case 1:
      contents.erase(place, 1 + dice.Below(8));
      return absl::StrFormat("bytes dropped at %d", place);
    case 2:
      std::memset(&contents[place], dice.Below(2) == 0 ? 0 : 0xFF,
                  std::min(room, dice.Early(4096) + 1));
      return absl::StrFormat("bytes filled at %d", place);
    case 3:
    case 4:
      contents[place] = static_cast<char>(contents[place] ^ 1 << dice.Below(8));
      return absl::StrFormat("a bit flipped at %d", place);
    default: break;
  }
  const uint64_t number = dice.Among(kEdges);
  std::memcpy(&contents[place], &number, std::min<size_t>(room, dice.Below(2) == 0 ? 4 : 8));
  return absl::StrFormat("%d written at %d", number, place);
}

Document OtherValue(const Document& value, Dice& dice) {
  static const Document strays = Document::parse(
      R"([null, true, false, -1, 0.5, 1e300, -1e-300, "", "re:(", "re:(a*)*b", "../x", [], [[]], [0], {}])");
  if (dice.Below(3) == 0) return dice.Among(strays);
  if (value.is_boolean()) return !value.get<bool>();
  if (value.is_string()) return value.get<std::string>().substr(0, dice.Below(12));
  if (!value.is_number_integer() || dice.Below(2) == 0) return dice.Among(kEdges);
  const auto number = value.get<int64_t>();
  const std::array near = {number - 1, number + 1, number / 2, number * 2, -number};
  return dice.Among(near);
}

// Walks down from the top, so that a long list takes no more of the damage than its neighbours.
std::string DamageDocument(Document& document, Dice& dice) {
  std::string path;
  for (Document* parent = &document; parent->is_structured() && !parent->empty();) {
    // Quantization settings are one member among dozens, and what importers trust most.
    auto member = parent->find("quantization_config");
    if (member == parent->end() || dice.Below(2) == 0)
      member = std::next(parent->begin(), static_cast<ptrdiff_t>(dice.Below(parent->size())));
    path += "/" + (parent->is_object() ? member.key() : "#");
    if (member->is_structured() && !member->empty() && dice.Below(8) != 0) {
      parent = &*member;
    } else if (dice.Below(6) == 0) {
      parent->erase(member);
      return path + " removed";
    } else {
      *member = OtherValue(*member, dice);
      return path + " set to " + member->dump(-1, ' ', true, Document::error_handler_t::replace);
    }
  }
  return "nothing";
}

// Leaves a valid safetensors file, so that the damage reaches the importers.
std::string DamageTensor(Document& header, std::string& data, Dice& dice) {
  header.erase("__metadata__");
  const auto entry = std::next(header.begin(), static_cast<ptrdiff_t>(dice.Below(header.size())));
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the entry may be erased
  const std::string name = entry.key();
  const size_t begin = (*entry)["data_offsets"][0];
  const size_t end = (*entry)["data_offsets"][1];
  switch (dice.Below(5)) {
    case 0: {
      const std::string other =
          std::next(header.begin(), static_cast<ptrdiff_t>(dice.Below(header.size()))).key();
      std::swap(header[name], header[other]);
      return name + " exchanged with " + other;
    }
    case 1: {
      Document moved = std::move(*entry);
      header.erase(name);
      header[name.substr(0, name.size() - 1)] = std::move(moved);
      return name + " renamed";
    }
    case 2: {
      constexpr std::array<std::pair<const char*, size_t>, 8> kTypes = {{{"U8", 1},
                                                                         {"I8", 1},
                                                                         {"F8_E4M3", 1},
                                                                         {"F16", 2},
                                                                         {"BF16", 2},
                                                                         {"I32", 4},
                                                                         {"F32", 4},
                                                                         {"I64", 8}}};
      const auto [type, bytes] = dice.Among(kTypes);
      const size_t count = (end - begin) / bytes;
      const size_t rows = std::gcd(count, size_t{1} << dice.Below(10));
      const std::array<std::vector<size_t>, 4> shapes = {
          {{count}, {rows, count / rows}, {count / rows, rows}, {1, rows, count / rows}}};
      (*entry)["dtype"] = type;
      (*entry)["shape"] = dice.Among(shapes);
      return name + " retyped as " + entry->dump();
    }
    default: break;
  }
  if (begin == end) return "nothing";
  const size_t place = begin + dice.Below(end - begin) / 4 * 4;
  const uint64_t number = dice.Among(kEdges);
  std::memcpy(&data[place], &number, std::min<size_t>(end - place, 4));
  return absl::StrFormat("%d written in %s", number, name);
}

std::string DamageSafetensors(std::string& contents, Dice& dice) {
  uint64_t length = 0;
  std::memcpy(&length, contents.data(), sizeof(length));
  Document header = Document::parse(contents.substr(sizeof(length), length));
  std::string data = contents.substr(sizeof(length) + length);
  std::string damage =
      dice.Below(5) == 0 ? DamageDocument(header, dice) : DamageTensor(header, data, dice);
  // With no padding, most tensors are unaligned as well.
  const std::string text = header.dump();
  length = text.size();
  contents = std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text + data;
  return damage;
}

}  // namespace

std::string Damage(std::string_view name, std::string& contents, uint64_t seed) {
  Dice dice(seed);
  const bool keeps_syntax = dice.Below(5) != 0;
  if (keeps_syntax && name.ends_with(".safetensors")) return DamageSafetensors(contents, dice);
  if (!keeps_syntax || !name.ends_with(".json")) return DamageBytes(contents, dice);
  Document document = Document::parse(contents);
  std::string damage = DamageDocument(document, dice);
  contents = document.dump(-1, ' ', false, Document::error_handler_t::replace);
  return damage;
}

}  // namespace bitsift
