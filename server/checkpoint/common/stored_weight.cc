#include "server/checkpoint/common/stored_weight.h"

#include "absl/strings/ascii.h"

namespace bitsift {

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

}  // namespace bitsift
