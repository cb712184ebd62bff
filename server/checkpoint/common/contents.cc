#include "server/checkpoint/common/contents.h"

#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "kernels/quant/float_formats.h"

namespace bitsift::checkpoint {

float FloatAt(const StoredTensor& tensor, int64_t index) {
  if (tensor.dtype == "F32") return ElementAt<float>(tensor.data, index);
  const auto bits = ElementAt<uint16_t>(tensor.data, index);
  return tensor.dtype == "F16" ? F16ToFloat(bits) : Bf16ToFloat(bits);
}

int64_t ElementsOf(const StoredTensor& tensor) {
  // The other sizes of an empty tensor are not bounded by its data.
  if (tensor.data.empty()) return 0;
  return std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
}

StoredWeight StoredWeight::Plain(const StoredTensor& tensor) {
  StoredWeight weight{.type = tensor.dtype, .shape = tensor.shape, .data = {tensor.data}};
  const absl::StatusOr<QuantFormat> format = ParseFormat(absl::AsciiStrToLower(tensor.dtype));
  if (!format.ok() || IsQuantized(format->codec)) return weight;
  weight.type = FormatName(*format);
  weight.format = *format;
  weight.import = [codec = format->codec, tensor](ThreadPool& /*pool*/) {
    const int64_t values = std::ssize(tensor.data) / (InfoOf(codec).bits / 8);
    const int64_t columns = values == 0 || tensor.shape.empty() ? 1 : tensor.shape.back();
    return QuantMatrix::View(codec, values / columns, columns, tensor.data.data());
  };
  return weight;
}

void Checkpoint::Evict(const StoredWeight& weight) const {
  for (const std::span<const std::byte> data : weight.data) {
    for (const MappedFile& file : files) file.Evict(data);
  }
}

void Checkpoint::NoteUnusedActivationScales(int64_t count) {
  notes.push_back(absl::StrFormat(
      "the checkpoint's rounding of activations or the KV cache goes unused (%d stored scales): "
      "bitsift's own scales are dynamic",
      count));
}

}  // namespace bitsift::checkpoint
