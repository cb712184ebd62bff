#include "server/cli/inspect/tensor_table.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "server/cli/report.h"

namespace bitsift::cli {
namespace {

struct TensorGroup {
  model::TensorSummary first;  // named by the pattern, if there are more
  int64_t count = 0;
  std::set<int> layers;
};

// In the order of their first members.
std::vector<TensorGroup> GroupTensors(std::span<const model::TensorSummary> tensors) {
  std::vector<TensorGroup> groups;
  std::map<std::tuple<std::string, std::vector<int64_t>, std::string, std::string>, size_t> places;
  for (const model::TensorSummary& tensor : tensors) {
    std::vector<std::string> parts = absl::StrSplit(tensor.name, '.');
    std::vector<int> numbers;
    for (std::string& part : parts) {
      if (int number = 0; absl::SimpleAtoi(part, &number)) {
        numbers.push_back(number);
        part = "*";
      }
    }
    const std::string pattern = absl::StrJoin(parts, ".");
    const auto [place, is_new] =
        places.try_emplace({pattern, tensor.shape, tensor.stored, tensor.format}, groups.size());
    if (is_new) groups.push_back({tensor});
    TensorGroup& group = groups[place->second];
    if (++group.count > 1) group.first.name = pattern;
    if (!numbers.empty()) group.layers.insert(numbers.front());
  }
  return groups;
}

// "0-2,5,7-9".
std::string DescribeRanges(const std::set<int>& numbers) {
  std::string text;
  for (const int number : numbers) {
    if (!numbers.contains(number - 1)) {
      absl::StrAppend(&text, text.empty() ? "" : ",", number);
    } else if (!numbers.contains(number + 1)) {
      absl::StrAppend(&text, "-", number);
    }
  }
  return text;
}

}  // namespace

void PrintTensorTable(std::span<const model::TensorSummary> tensors) {
  const std::vector<TensorGroup> groups = GroupTensors(tensors);
  const auto widest = [&](std::string model::TensorSummary::* column) {
    size_t width = std::string_view("Stored").size();
    for (const TensorGroup& group : groups) width = std::max(width, (group.first.*column).size());
    return static_cast<int>(width);
  };
  const int names = widest(&model::TensorSummary::name);
  const int stored = widest(&model::TensorSummary::stored);
  const int loaded = widest(&model::TensorSummary::format);
  absl::PrintF("%-*s  %6s  %-18s %-*s %-*s %10s %6s  %s\n", names, "Tensor", "Count", "Shape",
               stored, "Stored", loaded, "Loaded", "Size", "Bits", "Layers");
  for (const auto& [tensor, count, layers] : groups) {
    absl::PrintF("%-*s  %6d  %-18s %-*s %-*s %10s %6.2f%s\n", names, tensor.name, count,
                 absl::StrJoin(tensor.shape, " x "), stored, tensor.stored, loaded, tensor.format,
                 DescribeBytes(count * tensor.bytes),
                 BitsPerWeight(tensor.bytes, tensor.parameters),
                 layers.empty() ? "" : "  " + DescribeRanges(layers));
  }
}

}  // namespace bitsift::cli
