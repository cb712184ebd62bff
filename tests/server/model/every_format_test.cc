// Every family in every method of the safetensors importers. importers_test.cc checks the layouts
// against their own libraries; this checks that each family finds, cuts and turns their matrices.

#include "kernels/quant/float_formats.h"
#include "kernels/random.h"
#include "tests/server/model/fixtures.h"
#include "tests/server/model/model_copy.h"

namespace bitsift::model {
namespace {

using Tensor = ModelCopy::Tensor;

template <typename T>
Tensor Tabulate(const char* dtype, std::vector<int64_t> shape, const auto& element) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  std::vector<T> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = element(i);
  return {
      dtype, std::move(shape), {reinterpret_cast<const char*>(values.data()), count * sizeof(T)}};
}

// Four-bit codes and a scale for each row, which every method can store.
struct Matrix {
  uint32_t Code(int64_t row, int64_t column) const {
    return RandomBits(seed, row * columns + column) % 16;
  }
  int Value(int64_t index) const {
    return static_cast<int>(Code(index / columns, index % columns)) - 8;
  }
  static float Scale(int64_t row) { return static_cast<float>(4 + row % 5) / 128; }
  static float InputScale(int64_t column) { return static_cast<float>(3 + column % 3) / 4; }

  Tensor Scales(std::vector<int64_t> shape) const {
    return Tabulate<float>("F32", std::move(shape), Scale);
  }
  Tensor Bytes() const {
    return Tabulate<int8_t>("I8", {rows, columns}, [&](int64_t i) { return Value(i); });
  }

  int64_t rows;
  int64_t columns;
  uint64_t seed;
};

using Parts = std::map<std::string, Tensor>;

Parts Words(const Matrix& matrix, std::vector<int64_t> shape, const auto& code) {
  const auto word = [&](int64_t i) {
    uint32_t codes = 0;
    for (int field = 0; field < 8; ++field) codes |= code(i, field) << 4 * field;
    return codes;
  };
  return {{"qweight", Tabulate<uint32_t>("I32", std::move(shape), word)},
          {"qzeros",
           Tabulate<uint32_t>("I32", {1, matrix.rows / 8}, [](int64_t) { return 0x88888888; })},
          {"scales", matrix.Scales({1, matrix.rows})}};
}

Parts Gptq(const Matrix& m) {
  return Words(m, {m.columns / 8, m.rows},
               [&](int64_t i, int field) { return m.Code(i % m.rows, i / m.rows * 8 + field); });
}

Parts Awq(const Matrix& m) {
  return Words(m, {m.columns, m.rows / 8}, [&](int64_t i, int field) {
    return m.Code(8 * i % m.rows + int64_t{field} % 4 * 2 + field / 4, 8 * i / m.rows);
  });
}

Parts CompressedTensors(const Matrix& m) {
  return {{"weight", m.Bytes()}, {"weight_scale", m.Scales({m.rows, 1})}};
}

Parts Fp8(const Matrix& m) {
  const auto code = [&](int64_t i) { return FloatToE4m3(m.Value(i)); };
  return {{"weight", Tabulate<uint8_t>("F8_E4M3", {m.rows, m.columns}, code)},
          {"weight_scale", m.Scales({m.rows, 1})}};
}

Parts ModelOpt(const Matrix& m) {
  return {{"weight", m.Bytes()},
          {"weight_scale", m.Scales({m.rows})},
          {"pre_quant_scale", Tabulate<float>("F32", {m.columns}, Matrix::InputScale)}};
}

constexpr float kAbsmax = 0.25F;

Parts Bitsandbytes(const Matrix& m) {
  const std::string state = Json{
      {"quant_type", "nf4"},
      {"blocksize", 32},
      {"dtype", "float32"},
      {"shape",
       {m.rows, m.columns}}}.dump();
  const auto pair = [&](int64_t i) { return (m.Value(2 * i) + 8) << 4 | (m.Value(2 * i + 1) + 8); };
  return {
      {"weight", Tabulate<uint8_t>("U8", {m.rows * m.columns / 2, 1}, pair)},
      {"weight.absmax",
       Tabulate<float>("F32", {m.rows * m.columns / 32}, [](int64_t) { return kAbsmax; })},
      {"weight.quant_map", Tabulate<float>("F32", {16}, [](int64_t i) { return kNf4Values[i]; })},
      {"weight.quant_state.bitsandbytes__nf4", {"U8", {std::ssize(state)}, state}}};
}

struct Method {
  const char* settings;
  Parts (*write)(const Matrix&);

  float Weight(const Matrix& m, int64_t row, int64_t column) const {
    if (write == Bitsandbytes) return kNf4Values[m.Code(row, column)] * kAbsmax;
    return m.Value(row * m.columns + column) * Matrix::Scale(row) *
           (write == ModelOpt ? Matrix::InputScale(column) : 1);
  }
};

constexpr std::array kMethods = {
    Method{R"({"quant_method": "gptq", "bits": 4, "group_size": -1, "format": "gptq_v2"})", Gptq},
    Method{R"({"quant_method": "awq", "bits": 4, "group_size": -1, "version": "gemm"})", Awq},
    Method{R"({"quant_method": "compressed-tensors", "format": "int-quantized",
               "quantization_status": "compressed", "config_groups": {"all": {"targets": ["Linear"],
               "weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}}})",
           CompressedTensors},
    Method{R"({"quant_method": "fbgemm_fp8"})", Fp8},
    Method{R"({"quant_method": "modelopt", "quant_algo": "W8A8_SQ_PER_CHANNEL"})", ModelOpt},
    Method{R"({"quant_method": "bitsandbytes", "load_in_4bit": true})", Bitsandbytes},
};

// The family's configuration with rows that are whole groups, and no tensors.
void Empty(ModelCopy& model) {
  Json& text = model.config.contains("text_config") ? model.config["text_config"] : model.config;
  for (const auto& [key, size] : {std::pair{"intermediate_size", 32},
                                  {"moe_intermediate_size", 32},
                                  {"n_inner", 32},
                                  {"head_dim", 16}}) {
    if (text.contains(key)) text[key] = size;
  }
  model.tensors.clear();
}

void CheckFamily(const std::string& family, const Method& method) {
  SCOPED_TRACE(family + " as " + method.settings);
  ModelCopy plain(ModelFixture(family));
  ModelCopy quantized(ModelFixture(family));
  Empty(plain);
  Empty(quantized);
  quantized.config["quantization_config"] = Json::parse(method.settings);
  ASSERT_OK_AND_ASSIGN(const ModelSummary summary, InspectModel(plain.Save(), {.random = true}));
  for (const TensorSummary& tensor : summary.tensors) {
    const std::string& name = tensor.name;
    const uint64_t seed = plain.tensors.size();
    const bool in_layer = name.find_first_of("0123456789") != std::string::npos;
    const bool routes = name.ends_with(".gate.weight") || name.ends_with("router.layer.weight");
    if (!in_layer || routes || tensor.shape.size() != 2) {
      quantized.tensors[name] = plain.tensors[name] = Tabulate<float>(
          "F32", tensor.shape, [&](int64_t i) { return RandomUnit(seed, i) - 0.5F; });
      continue;
    }
    const bool transposed = family == "gpt2";
    const Matrix matrix{tensor.shape[transposed ? 1 : 0], tensor.shape[transposed ? 0 : 1], seed};
    plain.tensors[name] = Tabulate<float>("F32", tensor.shape, [&](int64_t i) {
      const auto [outer, inner] = std::div(i, tensor.shape[1]);
      return transposed ? method.Weight(matrix, inner, outer) : method.Weight(matrix, outer, inner);
    });
    for (const auto& [part, stored] : method.write(matrix))
      quantized.tensors[name.substr(0, name.rfind('.') + 1) + part] = stored;
  }
  const std::vector<int32_t> tokens = {3, 14, 15, 92, 65, 35, 89, 79};
  EXPECT_EQ(Score(*Load(quantized.Save(), "reference"), tokens, 4),
            Score(*Load(plain.Save(), "reference"), tokens, 4));
}

TEST(EveryFormatTest, ScoresAsTheSameWeightsDoUnquantized) {
  for (const Method& method : kMethods) {
    for (const char* family : kFixtureFamilies) CheckFamily(family, method);
    for (const char* family : kOtherDenseFamilies) CheckFamily(family, method);
    for (const char* family : kMixtureFamilies) CheckFamily(family, method);
  }
}

}  // namespace
}  // namespace bitsift::model
