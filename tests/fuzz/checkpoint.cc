// A model folder's files, one at a time: config.json, a quantizer's settings with the tensors of
// one module, a safetensors file, an index of shards, and a record of the basis. An input has a
// section for each.

#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "server/checkpoint/basis/conversion.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/importers/importers.h"
#include "server/checkpoint/safetensors/safetensors.h"
#include "tests/fuzz/properties.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostTensorBytes = 1 << 16;
// A tensor whose every value counts, such as a table or an order, is no longer.
constexpr size_t kExampleBytes = 1024;

std::span<const std::byte> BytesOf(std::string_view text) { return std::as_bytes(std::span(text)); }

std::string Safetensors(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

// Of a type such as "F8_E4M3" or "BF16", and a shape. Wraps round where it overflows.
uint64_t SizeOf(const std::string& dtype, const std::vector<int64_t>& shape) {
  const size_t digit = dtype.find_first_of("123468");
  uint64_t bits = digit == std::string::npos ? 8 : std::strtoul(&dtype[digit], nullptr, 10);
  for (const int64_t size : shape) bits *= size;
  return bits / 8;
}

bool CheckSafetensors(const std::string& file) {
  Accepted(checkpoint::ParseSafetensorsMetadata(BytesOf(file), "format"));
  const auto tensors = checkpoint::ParseSafetensors(BytesOf(file));
  if (!Accepted(tensors)) return false;
  uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof(length));
  std::string owners(file.size() - sizeof(length) - length, '-');
  for (const auto& [name, tensor] : *tensors) {
    const size_t begin = tensor.data.data() - BytesOf(file).last(owners.size()).data();
    const size_t size = tensor.data.size();
    REQUIRE(size == SizeOf(tensor.dtype, tensor.shape) && begin <= owners.size());
    REQUIRE(owners.substr(begin, size) == std::string(size, '-'));
    owners.replace(begin, size, size, '+');
    CheckWeight(checkpoint::StoredWeight::Plain(tensor));
  }
  REQUIRE(!absl::StrContains(owners, '-'));
  if (!owners.empty() && !tensors->contains("extra")) {
    const std::string extra = R"({"extra":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)";
    const std::string overlapping = Safetensors(extra + file.substr(sizeof(length) + 1, length - 1),
                                                file.substr(sizeof(length) + length));
    REQUIRE(!checkpoint::ParseSafetensors(BytesOf(overlapping)).ok());
  }
  const size_t cut = Dice(file).Below(file.size());
  REQUIRE(absl::IsDataLoss(checkpoint::ParseSafetensors(BytesOf(file).first(cut)).status()));
  return true;
}

bool CheckIndex(const std::string& text) {
  const fs::path folder = WriteFolder({{checkpoint::kShardIndexFile, text}});
  const absl::StatusOr<checkpoint::ShardIndex> index =
      checkpoint::ReadShardIndex(folder / checkpoint::kShardIndexFile);
  if (!Accepted(index)) return false;
  for (const auto& [shard, tensors] : *index) {
    REQUIRE((folder / shard).lexically_normal().parent_path() == folder && !tensors.empty());
    REQUIRE((folder / shard).lexically_normal().filename() == shard.c_str());
  }
  return true;
}

// A record is written as it was read, and converts a delta of the shape that it states.
bool CheckBasisRecord(const std::string& text) {
  constexpr int64_t kMostChannels = 256;
  const absl::StatusOr<checkpoint::TensorBases> tensors = checkpoint::ParseBasisRecord(text);
  if (!Accepted(tensors)) return false;
  const std::string written = checkpoint::FormatBasisRecord(*tensors);
  const absl::StatusOr<checkpoint::TensorBases> again = checkpoint::ParseBasisRecord(written);
  REQUIRE(again.ok() && checkpoint::FormatBasisRecord(*again) == written);
  for (const auto& [name, tensor] : *tensors) {
    for (const checkpoint::MatrixBasis& matrix : tensor.matrices) {
      if (matrix.rows > kMostChannels || matrix.columns > kMostChannels) continue;
      const absl::StatusOr<checkpoint::ConvertedDelta> delta = checkpoint::ConvertDelta(
          matrix, {{std::vector<float>(matrix.rows, 1), std::vector<float>(matrix.columns, 1)}});
      REQUIRE(delta.ok() && delta->terms.size() == 1);
      REQUIRE(delta->bias.empty() || delta->bias.size() == delta->terms[0].outputs.size());
    }
  }
  return true;
}

// "tensors" gives each one's type and shape, and a section of its name gives bytes to repeat. Each
// gets a file of its own in `files`, so that AddressSanitizer sees a read past its end.
checkpoint::StoredTensors MakeTensors(Sections& sections, std::vector<std::string>& files) {
  const Json list = ParseJsonObject(sections["tensors"]).value_or(Json::object());
  files.reserve(list.size());
  checkpoint::StoredTensors tensors;
  for (auto [name, entry] : list.get<std::map<std::string, Json>>()) {
    const Json* shape = FindMember(entry, "shape");
    const auto is_size = [](const Json& size) { return size.is_number_unsigned(); };
    if (!shape || !shape->is_array() || !std::all_of(shape->begin(), shape->end(), is_size))
      continue;
    const uint64_t size = SizeOf(GetMember<std::string>(entry, "dtype").value_or(""), *shape);
    if (size > kMostTensorBytes) continue;
    std::string data = sections[name].empty() ? "\x11\x3C" : sections[name];
    while (data.size() < size) data += data;
    entry["data_offsets"] = {0, size};
    files.push_back(Safetensors(Json{{name, entry}}.dump(), data.substr(0, size)));
    files.back().shrink_to_fit();
    tensors.merge(
        checkpoint::ParseSafetensors(BytesOf(files.back())).value_or(checkpoint::StoredTensors()));
  }
  return tensors;
}

bool CheckImport(const fs::path& folder, Sections& sections) {
  const absl::StatusOr<Json> config = ParseJsonObject(sections[checkpoint::kConfigFile]);
  if (!Accepted(config)) return false;
  std::vector<std::string> files;
  checkpoint::StoredTensors tensors = MakeTensors(sections, files);
  checkpoint::Checkpoint checkpoint;
  if (!Accepted(checkpoint::ImportQuantized(folder, *config, tensors, checkpoint))) return false;
  // That one is asked before the weights are downloaded.
  REQUIRE(checkpoint::CheckQuantization(folder, *config).ok());
  for (const auto& [name, weight] : checkpoint.weights) CheckWeight(weight);
  return !checkpoint.weights.empty();
}

bool CheckConfig(Sections files) {
  const fs::path folder = WriteFolder(files);
  Accepted(checkpoint::ReadBasis(folder));
  const absl::StatusOr<model::ModelSpec> config = model::ReadModelSpec(folder);
  if (!Accepted(config)) return false;
  CheckModelSpec(*config);
  for (auto& [name, contents] : files) contents = AsOnWindows(contents);
  const absl::StatusOr<model::ModelSpec> again = model::ReadModelSpec(WriteFolder(files));
  REQUIRE(again.ok() && again->architecture == config->architecture &&
          again->layers == config->layers);
  return true;
}

bool TryCheckpoint(std::string_view input) {
  Sections sections = SplitSections(input);
  if (sections.contains("header")) {
    return CheckSafetensors(Safetensors(sections["header"], sections["data"]));
  }
  if (sections.contains("index")) return CheckIndex(sections["index"]);
  if (sections.contains("basis")) return CheckBasisRecord(sections["basis"]);
  if (!sections.contains(checkpoint::kConfigFile)) return CheckSafetensors(std::string(input));
  Sections files;
  for (const char* name : checkpoint::kQuantizationFiles) {
    if (sections.contains(name)) files[name] = sections[name];
  }
  if (sections.contains("tensors")) return CheckImport(WriteFolder(files), sections);
  files[checkpoint::kConfigFile] = sections[checkpoint::kConfigFile];
  return CheckConfig(files);
}

// The settings of a quantized fixture, with the module whose name has `module` in it.
std::string ImportExample(Sections files, const std::string& module) {
  const std::string weights = files.extract(checkpoint::kWeightsFile).mapped();
  const checkpoint::StoredTensors tensors = checkpoint::ParseSafetensors(BytesOf(weights)).value();
  Json list = Json::object();
  for (const auto& [name, tensor] : tensors) {
    if (!absl::StrContains(name, module)) continue;
    list[name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}};
    const bool is_bulk = tensor.data.size() > kExampleBytes || name.ends_with("weight") ||
                         name.ends_with("packed") || absl::StrContains(name, "scale");
    files[name].assign(reinterpret_cast<const char*>(tensor.data.data()),
                       std::min(tensor.data.size(), is_bulk ? 16 : kExampleBytes));
  }
  files["tensors"] = list.dump();
  Json config = Json::parse(files[checkpoint::kConfigFile]);
  if (!config.contains("quantization_config") && config.contains("text_config"))
    config = Json(config["text_config"]);
  files[checkpoint::kConfigFile] = Json{
      {"model_type", config["model_type"]},
      {"quantization_config",
       config["quantization_config"]}}.dump();
  return JoinSections(files);
}

std::vector<std::string> CheckpointExamples() {
  const std::string header = R"({"__metadata__":{"format":"pt"},
      "a":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},
      "b":{"dtype":"F4","shape":[4],"data_offsets":[8,10]},
      "c":{"dtype":"F32","shape":[0,3],"data_offsets":[10,10]}})";
  std::vector<std::string> examples = {
      Safetensors(header, "0123456789"), JoinSections({{"header", header}, {"data", "0123456789"}}),
      JoinSections({{"index", R"({"weight_map":{"a":"one.safetensors","b":"two"}})"}})};
  examples.push_back(JoinSections({{"basis", R"({"steps":[{"rotate":2,"seed":5,"blocks":[1]},
      {"keep":[0,3]},{"scale":"AACAPwAAAEA="},{"fold_bias":"AACAPwAAAEA="},{"rotate":2,"seed":0}],
      "tensors":{"a":{"original":"b","matrices":[
          {"rows":4,"columns":2,"outputs":[0,1,2],"inputs":[3,2,4]}]}}})"}}));
  for (const std::string& folder : ListFixtures("native"))
    examples.push_back(JoinSections(
        {{checkpoint::kConfigFile, ReadFixtureFile(folder + "/" + checkpoint::kConfigFile)}}));
  for (const std::string& folder : ListFixtures("models")) {
    const Json config = Json::parse(ReadFixtureFile(folder + "/" + checkpoint::kConfigFile));
    examples.push_back(JoinSections({{checkpoint::kConfigFile, config.dump()}}));
  }
  const Json variants = Json::parse(ReadFixtureFile("model_variants.json"));
  for (const Json& variant : variants["variants"]) {
    const std::string family = variant["family"];
    Json config = Json::parse(ReadFixtureFile("models/" + family + "/" + checkpoint::kConfigFile));
    for (const Json& key : variant["removed"]) config.erase(key.get<std::string>());
    config.update(variant["changes"]);
    examples.push_back(JoinSections({{checkpoint::kConfigFile, config.dump()}}));
  }
  for (const std::string& folder : ListFixtures("quantized")) {
    const Sections files = ReadFixture(folder);
    const size_t before = examples.size();
    for (const char* module :
         {"0.self_attn.q_proj", "0.mlp.down_proj", "0.attention.dense.", "0.attn.c_proj",
          "experts.0.down_proj", ".experts.down_proj", "0.block_sparse_moe.input_linear",
          "language_model.layers.0.mlp.experts."}) {
      const std::string example = ImportExample(files, module);
      if (TryCheckpoint(example)) examples.push_back(example);
    }
    REQUIRE(examples.size() > before);
  }
  return examples;
}

}  // namespace

const Target kCheckpoint = {"checkpoint", TryCheckpoint, CheckpointExamples, R"(
    BOOL U8 I8 I16 I32 I64 F16 BF16 F32 F8_E4M3 F8_E5M2 F8_E8M0 F6_E2M3 .. / g_idx qzeros
    weight_g_idx weight_zero_point weight_global_scale weight_scale_inv pre_quant_scale bits w_bit
    group_size q_group_size zero_point sym desc_act dynamic checkpoint_format gptq_v2 awq gemm fp8
    fbgemm_fp8 weight_block_size block_structure num_bits strategy channel block tensor group
    tensor_group symmetric actorder re:.* re:(.*)*x Linear Embedding -:.* +:.* mixed_precision
    quantized_layers quant_algo w4a16_awq nvfp4_awq w8a16 blocksize nested_offset compression_config
    rope_scaling rope_parameters rope_theta rope_type yarn longrope llama3 linear factor beta_fast
    beta_slow mscale mscale_all_dim attention_factor truncate original_max_position_embeddings
    partial_rotary_factor head_dim layer_types sliding_window sliding_window_pattern mlp_only_layers
    decoder_sparse_step query_pre_attn_scalar attention_multiplier attn_logit_softcapping
    bitsift_basis sha256 mxfp4 _blocks _scales _scale_inv text_config transform_config apply location
    weight_input Infinity time_step_limit output_gate_type full_attention_interval gating n_group
    topk_group global_head_dim num_global_key_value_heads num_kv_shared_layers q_lora_rank rotary_dim
    hybrid_override_pattern moe_latent_size full_attn_idxs block_ff_dim no_rope_layer_interval)"};

}  // namespace bitsift::fuzz
