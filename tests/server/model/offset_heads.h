// Fixtures whose heads have what makes Pythia's and GPT-2's hard to round.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/quant/float_formats.h"
#include "kernels/random.h"
#include "tests/server/model/fixtures.h"
#include "tests/server/model/model_copy.h"

namespace bitsift::model {

// A fixture with one seeded vector added to every row of a tensor of f32 or f16, and saved in f32.
// The vector's elements reach `ratio` times the tensor's largest.
class OffsetModel : public ModelCopy {
 public:
  OffsetModel(const std::string& family, const std::string& name, float ratio)
      : ModelCopy(ModelFixture(family)) {
    Tensor& tensor = tensors.at(name);
    std::vector<float> values = ValuesOf(tensor);
    const float largest = std::max(std::ranges::max(values), -std::ranges::min(values));
    for (size_t i = 0; i < values.size(); ++i)
      values[i] += ratio * largest * (2 * RandomUnit(1, i % tensor.shape.back()) - 1);
    tensor.dtype = "F32";
    tensor.data.assign(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }

  // The rows of the head share a large part, as Pythia's do.
  static OffsetModel OfHead() { return {"gpt_neox", "embed_out.weight", 20}; }
  // The same where the head is the embedding too, as in GPT-Neo.
  static OffsetModel OfTiedHead() { return {"gpt2", "transformer.wte.weight", 3}; }
  // The head's inputs share a large part, as GPT-2's do.
  static OffsetModel OfHeadInputs() { return {"gpt2", "transformer.ln_f.bias", 100}; }

 private:
  static std::vector<float> ValuesOf(const Tensor& tensor) {
    const size_t width = tensor.dtype == "F16" ? sizeof(uint16_t) : sizeof(float);
    std::vector<float> values(tensor.data.size() / width);
    for (size_t i = 0; i < values.size(); ++i) {
      uint32_t bits = 0;
      std::memcpy(&bits, &tensor.data[i * width], width);
      values[i] = width == sizeof(float) ? std::bit_cast<float>(bits) : F16ToFloat(bits);
    }
    return values;
  }
};

}  // namespace bitsift::model
