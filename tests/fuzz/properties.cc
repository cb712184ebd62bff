#include "tests/fuzz/properties.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/utf8.h"
#include "server/model/spec/tensors.h"
#include "server/text/reply/text_stream.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

void CheckDefaults(const GenerationDefaults& defaults) {
  REQUIRE(std::ranges::adjacent_find(defaults.eos_ids, std::greater_equal()) ==
          defaults.eos_ids.end());
  REQUIRE(defaults.eos_ids.empty() || defaults.eos_ids[0] >= 0);
  for (const SettingInfo& setting : kSettings) {
    REQUIRE(setting.Check(defaults.settings[setting].value_or(setting.least)).ok());
  }
}

void CheckIds(const Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  const absl::StatusOr<std::string> text = tokenizer.Decode(ids, {.skip_special_tokens = true});
  REQUIRE(text.ok() && !FindInvalidUtf8(*text));
  TextStream stream = TextStream::Create(tokenizer).value();
  std::string streamed;
  for (const int32_t id : ids) streamed += stream.Push(id).text;
  REQUIRE(streamed + stream.Flush().text == *text);
}

ThreadPool& OneThread() {
  static ThreadPool pool(1);
  return pool;
}

bool IsFinite(float value) { return std::isfinite(value); }

}  // namespace

bool IsSampleToken(std::string_view token) {
  // With how byte-level BPE and SentencePiece write a space.
  return token.find_first_not_of("the12\u0120\u2581") == std::string_view::npos ||
         token == "<0x0A>" || token == "<0xCC>" || token == "<0x81>";
}

std::vector<int32_t> CheckModelText(const ModelText& model, std::string_view text) {
  CheckDefaults(model.defaults());
  const auto chat = model.EncodeChat({.messages = {{"user", std::string(text)}}});
  if (Accepted(chat)) CheckIds(model.tokenizer(), *chat);
  REQUIRE(!FindInvalidUtf8(std::string(chat.status().message())));
  const auto ids = model.tokenizer().Encode(text);
  if (!Accepted(ids)) return {};
  REQUIRE(!FindInvalidUtf8(text));
  CheckIds(model.tokenizer(), *ids);
  return *ids;
}

void CheckModelConfig(const ModelConfig& config) {
  for (const int size : {config.vocabulary, config.hidden_size, config.mlp_size, config.layers,
                         config.heads, config.kv_heads, config.head_size, config.context}) {
    REQUIRE(size > 0);
  }
  REQUIRE(config.heads % config.kv_heads == 0 && config.experts.choices <= config.experts.count);
  REQUIRE(std::ssize(config.windows) == config.layers && std::ranges::min(config.windows) >= 0);
  for (const float factor : {config.embedding_multiplier, config.residual_multiplier,
                             config.logit_divisor, config.AttentionScale(0)}) {
    REQUIRE(std::isfinite(factor) && factor > 0);
  }
  REQUIRE(IsWithin(config.norm_epsilon, 0, 1) && config.score_cap >= 0 && config.logit_cap >= 0);
  for (const Rope& rope : config.ropes) {
    REQUIRE(rope.size() >= 2 && rope.size() <= config.head_size);
    for (const std::vector<float>& frequencies : {rope.frequencies, rope.long_frequencies}) {
      for (const float frequency : frequencies) REQUIRE(IsFinite(frequency * config.context));
      const std::vector<float> table = RopeTable(frequencies, rope.magnitude, 3, OneThread());
      REQUIRE(std::ranges::all_of(table, IsFinite));
    }
  }
  if (config.layers * std::max(config.experts.count, 1) > 16) return;
  for (const TensorSpec& tensor : ListTensors(config)) {
    REQUIRE(tensor.rows > 0 && tensor.columns > 0);
  }
}

void CheckWeight(const StoredWeight& weight) {
  if (!weight.import) return;
  const absl::StatusOr<QuantMatrix> matrix = weight.import(OneThread());
  if (!Accepted(matrix)) return;
  REQUIRE(matrix->format() == weight.format && CheckFormat(weight.format).ok());
  const int64_t values = matrix->rows() * matrix->columns();
  REQUIRE(std::reduce(weight.shape.begin(), weight.shape.end(), uint64_t{1}, std::multiplies()) ==
          static_cast<uint64_t>(values));
  std::vector<int32_t> order = matrix->input_map().order;
  std::ranges::sort(order);
  REQUIRE(order.empty() || std::ssize(order) == matrix->columns());
  for (int32_t i = 0; i < std::ssize(order); ++i) REQUIRE(order[i] == i);
  if (values == 0) return;
  std::vector<float> row(matrix->columns());
  matrix->DecodeRow(matrix->rows() - 1, row);
}

}  // namespace bitsift::fuzz
