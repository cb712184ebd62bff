#include "kernels/quant/quant_params.h"

#include <cstring>

#include "kernels/quant/float_formats.h"

namespace bitsift {
namespace {

template <typename T>
T Load(const std::byte* place) {
  T value;
  std::memcpy(&value, place, sizeof(T));
  return value;
}

float ReadNumber(ScaleType type, const std::byte* place, const std::byte* span_factor) {
  switch (type) {
    case ScaleType::kF16: return F16ToFloat(Load<uint16_t>(place));
    case ScaleType::kBf16: return Bf16ToFloat(Load<uint16_t>(place));
    case ScaleType::kF32: return Load<float>(place);
    case ScaleType::kE4m3: return E4m3ToFloat(Load<uint8_t>(place));
    case ScaleType::kTwoLevel: break;
  }
  return F16ToFloat(Load<uint16_t>(span_factor)) * static_cast<float>(Load<int8_t>(place));
}

}  // namespace

QuantParams QuantParams::Read(QuantFormat format, const Places& places) {
  QuantParams params{.scale = ReadNumber(format.scale_type, places.scale, places.span_scale)};
  if (format.shift == Shift::kNone) return params;
  params.lift = static_cast<float>(1 << (InfoOf(format.codec).bits - 1));
  if (format.shift == Shift::kZeroPoint) {
    params.lift -= static_cast<float>(Load<uint8_t>(places.shift));
  } else {
    params.offset = ReadNumber(format.scale_type, places.shift, places.span_offset);
  }
  return params;
}

}  // namespace bitsift
