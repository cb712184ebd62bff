// What a user asks of `bitsift quantize`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "kernels/quant/codec.h"

namespace bitsift::quantizer {

// The stages run in this order, whatever the order of their names.
struct Stages {
  bool rotate = false;
  bool distill = false;
  bool smooth = false;
  bool awq = false;
  bool gptq = false;
  // The user named no stage, so one that does not apply to the model is left out, and not refused.
  bool optional = false;

  bool rescales() const { return smooth || awq; }
  bool needs_text() const { return distill || rescales() || gptq; }
};

struct Method {
  Stages stages;
  // What it makes of the layers, unless the recipe says otherwise. With neither, they stay as
  // stored.
  std::optional<QuantFormat> format;
  std::optional<double> bits_per_weight;
};

// "default", "none", a recipe's name, or stages with commas between them.
absl::StatusOr<Method> ParseMethod(const std::string& text);

enum class Container { kNative, kCompressedTensors };

// As ParseFormat, but for an export plain "fp8" has a scale for each row: vLLM takes no groups.
absl::StatusOr<QuantFormat> ParseFormatFor(Container container, const std::string& text);

struct Rule {
  // Whether the pattern, a glob, matches some whole steps of the name: "down_proj",
  // "layers.1?.mlp".
  bool Matches(const std::string& tensor) const;

  std::string pattern;
  std::optional<QuantFormat> format;  // none: the tensor is left alone
};

// PATTERN=FORMAT or PATTERN=keep.
absl::StatusOr<Rule> ParseRule(const std::string& text, Container container = Container::kNative);

struct KeptLayers {
  int count = 0;          // 0: all
  std::vector<int> list;  // ascending. If it is empty, the layers that matter most are kept.
};

// A count, such as "10", or a list, such as "0-4,7" or "3,".
absl::StatusOr<KeptLayers> ParseKeptLayers(const std::string& text);

struct Recipe {
  bool needs_text() const;
  Json ToJson() const;

  Stages stages;
  // For the layers' matrices. At most one is set.
  std::optional<QuantFormat> format;
  std::optional<double> bits_per_weight;
  // False for a method's own budget, which the user did not choose. It then covers only the
  // matrices that no rule names, and gives way where their smallest formats exceed it.
  bool budget_is_binding = true;
  std::optional<QuantFormat> embedding_format;
  std::optional<QuantFormat> head_format;  // also the embedding's, unless that has its own
  std::optional<QuantFormat> router_format;
  std::vector<Rule> rules;  // the last that matches applies
  KeptLayers layers;
  double pruned_share = 0;
  double damping = 0.01;  // of the mean of a Hessian's diagonal
  uint64_t seed = 0;
  Container container = Container::kNative;
};

}  // namespace bitsift::quantizer
