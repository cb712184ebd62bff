#include "kernels/cpu/vector/scale_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

constexpr int kAhead = 4096;

template <ScaleType Type>
constexpr ptrdiff_t kScaleBytes =
    ptrdiff_t{kStrip} * QuantFormat{{}, kGroupQuantum, Type}.scale_bytes();

// Vector `v` of a strip of numbers. Two levels also need their strip of span factors.
template <ScaleType Type>
[[gnu::always_inline]] inline Floats LoadNumbers(const std::byte* numbers, const std::byte* span,
                                                 ptrdiff_t v) {
  if constexpr (Type == ScaleType::kF16) return LoadF16(numbers + v * kLanes * 2);
  if constexpr (Type == ScaleType::kBf16) return LoadBf16(numbers + v * kLanes * 2);
  if constexpr (Type == ScaleType::kF32) return Load(numbers + v * kLanes * 4);
  if constexpr (Type == ScaleType::kE4m3)
    return LoadE4m3AsF16(numbers + v * kLanes) * float{kE4m3OverF16};
  return LoadInt8(numbers + v * kLanes) * LoadF16(span + v * kLanes * 2);
}

[[gnu::always_inline]] inline Floats LoadZeroPoints(const std::byte* zeros) {
  const Floats wrapped = LoadInt8(zeros);
  return wrapped < 0 ? wrapped + 256 : wrapped;
}

}  // namespace

template <ScaleType Type, int Parts>
[[gnu::flatten]] void ScaleReader::ReadAs(int64_t count, BlockParams* params) {
  // Copies, which the stores below cannot alias.
  const auto [step, zero, bias] = numbering_;
  const Shift shift = layout_.format.shift;
  const int64_t group_size = layout_.format.group_size;
  const int group_bytes = layout_.group_bytes;
  const std::byte* stream = stream_;
  int64_t column = column_;
  int64_t group_end = group_end_;
  Strip scales = scales_;
  Strip offsets = offsets_;

  for (int64_t i = 0; i < count * Parts; ++i, column += kBlockColumns / Parts) {
    if (column == group_end) {
      if (Type == ScaleType::kTwoLevel && column % kSpanColumns == 0) {
        span_ = stream;
        stream += layout_.span_bytes;
        FetchToL2(span_ + kAhead);
        FetchToL2(span_ + kAhead + kCacheLine);
      }
      for (int line = 0; line < group_bytes; line += kCacheLine) FetchToL2(stream + kAhead + line);
      const std::byte* shifts = stream + kScaleBytes<Type>;
#pragma GCC unroll 2
      for (ptrdiff_t v = 0; v < kStripVectors; ++v) {
        const Floats stored = LoadNumbers<Type>(stream, span_, v);
        scales[v] = stored * step;
        if (shift == Shift::kNone) {
          offsets[v] = scales[v] * (bias - zero);
        } else if (shift == Shift::kZeroPoint) {
          offsets[v] = stored * (bias * step - LoadZeroPoints(shifts + v * kLanes));
        } else {
          const std::byte* span =
              Type == ScaleType::kTwoLevel ? span_ + ptrdiff_t{2} * kStrip : nullptr;
          offsets[v] = MulAdd(scales[v], Splat(bias), LoadNumbers<Type>(shifts, span, v));
        }
      }
      stream += group_bytes;
      group_end += group_size;
    }
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      params[i / Parts].scales[i % Parts][v] = scales[v];
      params[i / Parts].offsets[i % Parts][v] = offsets[v];
    }
  }
  stream_ = stream;
  column_ = column;
  group_end_ = group_end;
  scales_ = scales;
  offsets_ = offsets;
}

// The default formats and MXFP4 have a scale for each block and no shift, which needs no branch.
template <ScaleType Type>
void ScaleReader::ReadBlockScales(int64_t count, BlockParams* params) {
  const float step = numbering_.step;
  const float offset = numbering_.bias - numbering_.zero;
  const std::byte* stream = stream_;
  for (int64_t i = 0; i < count; ++i, stream += kScaleBytes<Type>) {
    FetchToL2(stream + kAhead);
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats scales = LoadNumbers<Type>(stream, nullptr, v) * step;
      params[i].scales[0][v] = scales;
      params[i].offsets[0][v] = scales * offset;
    }
  }
  stream_ = stream;
}

[[gnu::flatten]] void ScaleReader::Read(int64_t count, BlockParams* params) {
  const QuantFormat& format = layout_.format;
  if (format.shift == Shift::kNone && format.group_size == kBlockColumns) {
    if (format.scale_type == ScaleType::kF16)
      return ReadBlockScales<ScaleType::kF16>(count, params);
    if (format.scale_type == ScaleType::kBf16)
      return ReadBlockScales<ScaleType::kBf16>(count, params);
  }
  const auto read = [&]<ScaleType Type> {
    if (layout_.half_groups()) return ReadAs<Type, 2>(count, params);
    ReadAs<Type, 1>(count, params);
  };
  switch (layout_.format.scale_type) {
    case ScaleType::kF16: return read.operator()<ScaleType::kF16>();
    case ScaleType::kBf16: return read.operator()<ScaleType::kBf16>();
    case ScaleType::kF32: return read.operator()<ScaleType::kF32>();
    case ScaleType::kE4m3: return read.operator()<ScaleType::kE4m3>();
    case ScaleType::kTwoLevel: return read.operator()<ScaleType::kTwoLevel>();
  }
}

}  // namespace bitsift::cpu::BITSIFT_ISA
