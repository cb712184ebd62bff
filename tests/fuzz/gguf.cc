// GGUF: the container, and the configuration, tokenizer and weights that are made of it.
//
// An input is the start of a file. Few edits of that keep its lengths and offsets right, so it may
// also be JSON that a file is written from:
//
//   {"keys": {NAME: [TYPE, VALUE or [VALUES]]}, "tensors": {NAME: [TYPE, SIZES...]}}

#include "server/checkpoint/gguf/gguf.h"

#include <nlohmann/json.hpp>

#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/gguf/header.h"
#include "server/checkpoint/gguf/text/text.h"
#include "tests/fuzz/properties.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

using enum checkpoint::GgufValueType;

constexpr int64_t kMostFileBytes = 1 << 18;
constexpr uint64_t kAlignment = 32;

template <typename T>
void Put(T number, std::string& file, size_t bytes = sizeof(T)) {
  file.append(reinterpret_cast<const char*>(&number), bytes);
}

void PutString(const std::string& text, std::string& file) {
  Put<uint64_t>(text.size(), file);
  file += text;
}

uint64_t Whole(const Json& value) { return value.is_number_integer() ? value.get<uint64_t>() : 1; }

void PutItem(checkpoint::GgufValueType type, const Json& item, std::string& file) {
  const double number = item.is_number() ? item.get<double>() : 0;
  if (type == kString) return PutString(item.is_string() ? item.get<std::string>() : "", file);
  if (type == kF32) return Put(static_cast<float>(number), file);
  if (type == kF64) return Put(number, file);
  Put(Whole(item), file, checkpoint::SizeOf(type));
}

// The members of `key` that are lists of two items or more.
std::map<std::string, const Json*> Entries(const Json& description, const char* key) {
  std::map<std::string, const Json*> entries;
  if (const Json* object = FindMember(description, key)) {
    for (const auto& [name, entry] : object->items()) {
      if (entry.is_array() && entry.size() >= 2) entries[name] = &entry;
    }
  }
  return entries;
}

std::string WriteHeader(const Json& description) {
  const auto keys = Entries(description, "keys");
  const auto tensors = Entries(description, "tensors");
  std::string file(checkpoint::kGgufMagic);
  Put<uint32_t>(3, file);
  Put<uint64_t>(tensors.size(), file);
  Put<uint64_t>(keys.size(), file);
  for (const auto& [name, entry] : keys) {
    const auto type = static_cast<checkpoint::GgufValueType>(Whole(entry->front()));
    const Json& value = entry->back();
    PutString(name, file);
    if (value.is_array()) Put(kArray, file);
    Put(type, file);
    if (!value.is_array()) {
      PutItem(type, value, file);
      continue;
    }
    Put<uint64_t>(value.size(), file);
    for (const Json& item : value) PutItem(type, item, file);
  }
  uint64_t offset = 0;
  for (const auto& [name, entry] : tensors) {
    PutString(name, file);
    Put<uint32_t>(entry->size() - 1, file);
    uint64_t weights = 1;
    for (size_t i = entry->size() - 1; i > 0; --i) {
      Put(Whole((*entry)[i]), file);
      weights *= Whole((*entry)[i]);
    }
    Put<uint32_t>(Whole(entry->front()), file);
    Put(offset, file);
    if (const auto type = checkpoint::FindGgmlType(Whole(entry->front())); type.ok()) {
      offset += (weights / (*type)->weights * (*type)->bytes + kAlignment - 1) & -kAlignment;
    }
  }
  return file;
}

// Returns the size of the whole file.
int64_t CheckHeader(std::string_view start, const checkpoint::GgufHeader& header) {
  int64_t end = 0;
  for (const checkpoint::GgufTensor& tensor : header.tensors) {
    REQUIRE(tensor.offset >= end && tensor.bytes > 0);
    end = tensor.offset + tensor.bytes;
  }
  // A download asks again as more of the file comes, and must not give up on a good one.
  const absl::Status early =
      checkpoint::ParseGgufHeader(start.substr(0, Dice(start).Below(start.size()))).status();
  REQUIRE(early.ok() || absl::IsDataLoss(early));
  return end;
}

bool CheckText(const std::filesystem::path& path, const checkpoint::GgufMetadata& metadata) {
  absl::StatusOr<Sections> files = checkpoint::ReadGgufTextFiles(path);
  if (!Accepted(files) || files->empty()) return false;
  REQUIRE(checkpoint::CheckGgufText(metadata).ok());
  const absl::StatusOr<text::ModelText> text = text::ModelText::Parse({.files = *std::move(files)});
  if (Accepted(text)) CheckModelText(*text, kSampleText);
  return text.ok();
}

bool CheckModel(const std::filesystem::path& path, const checkpoint::GgufMetadata& metadata) {
  const absl::StatusOr<model::ModelSpec> config = model::ReadModelSpec(path);
  if (!Accepted(config)) return false;
  // That one is asked before the tensors are downloaded.
  REQUIRE(checkpoint::CheckGgufSettings(metadata).ok());
  CheckModelSpec(*config);
  const absl::StatusOr<checkpoint::Checkpoint> checkpoint = checkpoint::OpenCheckpoint(path);
  if (!Accepted(checkpoint)) return false;
  const std::span<const std::byte> file = checkpoint->files[0].bytes();
  Dice dice(file.size());
  for (const auto& [name, weight] : checkpoint->weights) {
    // AddressSanitizer does not watch a mapped file.
    for (const std::span<const std::byte> data : weight.data) {
      REQUIRE(data.data() >= file.data() && data.data() + data.size() <= file.data() + file.size());
    }
    if (dice.Below(4) == 0) CheckWeight(weight);
  }
  return true;
}

bool TryGguf(std::string_view input) {
  const absl::StatusOr<Json> description = ParseJsonObject(input);
  const std::string written = description.ok() ? WriteHeader(*description) : "";
  const std::string_view start = description.ok() ? written : input;
  const absl::StatusOr<checkpoint::GgufHeader> header = checkpoint::ParseGgufHeader(start);
  if (!Accepted(header)) return false;
  const int64_t size = std::min(CheckHeader(start, *header), kMostFileBytes);
  std::string file(start);
  // That byte makes positive numbers of every type.
  file.resize(std::max<size_t>(size, file.size()), '\x3C');
  const std::filesystem::path path = WriteFolder({{"model.gguf", file}}) / "model.gguf";
  const bool has_text = CheckText(path, header->metadata);
  return CheckModel(path, header->metadata) || has_text;
}

template <typename T>
Json ValueOf(const checkpoint::GgufMetadata& metadata, std::string_view key) {
  if (metadata.values().at(key).is_array) return metadata.GetArray<T>(key).value();
  return metadata.Get<T>(key).value();
}

// Edits should fall on the settings, and not on hundreds of tokens that are all alike.
void KeepFewTokens(Json& keys) {
  const Json tokens = keys["tokenizer.ggml.tokens"][1];
  const Json kinds = keys["tokenizer.ggml.token_type"][1];
  for (Json& entry : keys) {
    Json& value = entry[1];
    if (!value.is_array()) continue;
    Json kept = Json::array();
    for (size_t i = 0; i < value.size(); ++i) {
      const bool is_merge = value.size() != tokens.size();
      std::string token = is_merge ? value[i] : tokens[i];
      std::erase(token, ' ');
      const bool is_control = !is_merge && kinds[i] >= 2 && kinds[i] <= 4;
      if (is_control || IsSampleToken(token)) kept.push_back(value[i]);
    }
    value = kept;
  }
  for (const auto& [key, entry] : keys.items()) {
    if (key.ends_with("_token_id")) entry[1] = Whole(entry[1]) % 4;
  }
}

// The keys of the tokenizer, or else the other keys, with small tensors for one layer.
Json Describe(const checkpoint::Gguf& gguf, bool tokenizer) {
  Json description;
  for (const auto& [key, value] : gguf.metadata.values()) {
    const bool is_text = key.starts_with("tokenizer.") || key.starts_with("general.sampling");
    if (is_text != tokenizer || key.starts_with("split.")) continue;
    description["keys"][std::string(key)] = {
        value.type, value.type == kString ? ValueOf<std::string_view>(gguf.metadata, key)
                    : value.type == kF32  ? ValueOf<double>(gguf.metadata, key)
                                          : ValueOf<int64_t>(gguf.metadata, key)};
  }
  if (tokenizer) {
    if (description["keys"].contains("tokenizer.ggml.tokens")) KeepFewTokens(description["keys"]);
    return description;
  }
  for (const auto& [name, tensor] : gguf.tensors) {
    if (name.starts_with("blk.") && !name.starts_with("blk.0.")) continue;
    // Gemma 4 takes only the divisors of proportional RoPE, and a description has no values.
    if (name == "rope_freqs.weight" && gguf.metadata.Has("gemma4.block_count")) continue;
    std::vector<int64_t> entry = tensor.shape;
    const bool has_heads = name.find("attn_q") != name.npos || name.find("attn_k") != name.npos;
    if (entry.size() > 1 && !has_heads) std::fill(entry.begin(), entry.end() - 1, 2);
    if (name.ends_with("_exps.scale")) entry = {2};  // one for each expert
    entry.insert(entry.begin(), tensor.type->id);
    description["tensors"][std::string(name)] = entry;
  }
  return description;
}

std::vector<std::string> GgufExamples() {
  std::vector<std::string> examples;
  for (const std::string& folder : ListFixtures("gguf")) {
    const Sections files = ReadFixture(folder);
    const checkpoint::Gguf gguf =
        checkpoint::Gguf::Open(WriteFolder(files) / files.begin()->first).value();
    for (const bool tokenizer : {false, true}) {
      if (tokenizer && !gguf.metadata.Has("tokenizer.ggml.tokens")) continue;
      const Json description = Describe(gguf, tokenizer);
      examples.push_back(description.dump());
      if (folder < "gguf/gpt2") examples.push_back(WriteHeader(description));
    }
  }
  return examples;
}

}  // namespace

const Target kGguf = {"gguf", TryGguf, GgufExamples, R"(
    general.alignment general.sampling.temp general.sampling.top_k split.count split.no yarn linear
    longrope none rope.scaling.type rope.scaling.factor rope.scale_linear rope.dimension_count
    rope.scaling.yarn_attn_factor rope.scaling.yarn_ext_factor tokenizer.ggml.fim_pad_token_id
    rope.scaling.attn_factor rope.scaling.yarn_beta_fast rope.scaling.original_context_length
    rope_freqs rope_factors_long rope_factors_short sliding_window sliding_window_pattern key_length
    value_length expert_count expert_used_count ffn_gate_exps ffn_up_exps attn_qkv bias
    ffn_gate_up_exps scale input_scale k_scale head_count_kv nextn_predict_layers recurrent_layers
    rope_pattern freq_base_swa dimension_count_swa key_length_mla expert_gating_func temperature_scale
    temperature_length yarn_log_multiplier attn_qkv_gate ssm_beta_alpha ssm_in ssm_a attn_kv_b
    add_bos_token add_eos_token add_space_prefix remove_extra_whitespaces normalizer.nfc eot_token_id
    metaspace.prepend_scheme chat_template.tool_use default llama-bpe gpt-4o tekken smollm starcoder
    deepseek-coder qwen2 gpt-2 no_vocab gemma4 laguna kimi-k2 deepseek-v3)"};

}  // namespace bitsift::fuzz
