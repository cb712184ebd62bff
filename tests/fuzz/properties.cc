#include "tests/fuzz/properties.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/utf8.h"
#include "server/model/blocks/model_weights.h"
#include "server/text/reply/text_stream.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

void CheckDefaults(const text::GenerationDefaults& defaults) {
  REQUIRE(std::ranges::adjacent_find(defaults.eos_ids, std::greater_equal()) ==
          defaults.eos_ids.end());
  REQUIRE(defaults.eos_ids.empty() || defaults.eos_ids[0] >= 0);
  for (const sampling::SettingInfo& setting : sampling::kSettings) {
    REQUIRE(setting.Check(defaults.settings[setting].value_or(setting.least)).ok());
  }
}

void CheckIds(const text::Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  const absl::StatusOr<std::string> text = tokenizer.Decode(ids, {.skip_special_tokens = true});
  REQUIRE(text.ok() && !FindInvalidUtf8(*text));
  text::TextStream stream = text::TextStream::Create(tokenizer).value();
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

std::vector<int32_t> CheckModelText(const text::ModelText& model, std::string_view text) {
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

void CheckModelSpec(const model::ModelSpec& model) {
  const auto is_positive = [](float factor) { return std::isfinite(factor) && factor > 0; };
  for (const int size : {model.vocabulary, model.hidden_size, model.layer_count(), model.context}) {
    REQUIRE(size > 0);
  }
  REQUIRE(is_positive(model.embedding.scale) && is_positive(model.residual_scale));
  REQUIRE(is_positive(model.head.scale) && model.head.cap >= 0);
  REQUIRE(model.norm.epsilon >= 0 && model.norm.epsilon <= 1);
  for (const model::AttentionSpec* attention : model::BlocksOf<model::AttentionSpec>(model)) {
    REQUIRE(attention->heads > 0 && attention->kv_heads > 0 && attention->head_size > 0);
    REQUIRE(attention->heads % attention->kv_heads == 0 && attention->window >= 0);
    REQUIRE(is_positive(attention->scale) && attention->score_cap >= 0);
    REQUIRE(!attention->rope || model.ropes.at(*attention->rope).size() <= attention->head_size);
  }
  for (const model::MlpSpec* mlp : model::BlocksOf<model::MlpSpec>(model)) REQUIRE(mlp->size > 0);
  int experts = 0;
  for (const model::MixtureSpec* mixture : model::BlocksOf<model::MixtureSpec>(model)) {
    REQUIRE(mixture->choices > 0 && mixture->choices <= mixture->experts && mixture->size > 0);
    experts += mixture->experts;
  }
  for (const model::Rope& rope : model.ropes) {
    REQUIRE(rope.size() >= 2);
    for (const std::vector<float>& frequencies : {rope.frequencies, rope.long_frequencies}) {
      for (const float frequency : frequencies) REQUIRE(IsFinite(frequency * model.context));
      const std::vector<float> table =
          model::RopeTable(frequencies, rope.magnitude, 3, OneThread());
      REQUIRE(std::ranges::all_of(table, IsFinite));
    }
  }
  if (std::max(model.layer_count(), experts) > 16) return;
  for (const model::TensorSpec& tensor : model::ListTensors(model)) {
    REQUIRE(tensor.rows > 0 && tensor.columns > 0);
  }
}

void CheckWeight(const checkpoint::StoredWeight& weight) {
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
