// The paged KV cache. A page holds, for each KV head, its keys as [head_size][kPageTokens] and then
// its values as [strips][kPageTokens][kStrip]. Both GEMMs of attention then run down the lanes, and
// read whole cache lines in order. With 8-bit elements, the scales of its keys and of its values
// follow. A page of latents is one head that has only values.
#pragma once

#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {

struct Int8 {
  static constexpr float kLargest = 127;
  static constexpr float kUnit = 1;  // what LoadCached's values must be multiplied by
  int8_t code;
};

struct Fp8 {
  static constexpr float kLargest = 448;
  static constexpr float kUnit = kE4m3OverF16;
  uint8_t code;
};

template <typename Element>
constexpr bool kScaled = sizeof(Element) == 1;

inline Floats LoadCached(const float* from) { return Load(from); }
inline Floats LoadCached(const uint16_t* from) { return LoadF16(from); }
inline Floats LoadCached(const Int8* from) { return LoadInt8(from); }
inline Floats LoadCached(const Fp8* from) { return LoadE4m3AsF16(from); }

using Bytes [[gnu::vector_size(kLanes)]] = uint8_t;

inline void StoreCached(Floats values, float* to) { Store(values, to); }
inline void StoreCached(Floats values, uint16_t* to) { StoreF16(values, to); }
inline void StoreCached(Floats values, Int8* to) {
  Store(__builtin_convertvector(Ints(values + kRounder), Bytes), to);
}

inline void StoreCached(Floats values, Fp8* to) {
  const auto magnitude = Floats(Ints(values) & 0x7FFFFFFF);
  // The last bit of this is worth an eighth of the value's octave, so adding it rounds, and leaves
  // the count of those eighths in the low bits.
  const Ints octave = Max(Ints(magnitude) & 0x7F800000, Ints(Splat(0x1p-6F)));
  const Ints eighths = Ints(magnitude + Floats(octave) * 0x1p20F) & 0x1F;
  const Ints code = ((octave - Ints(Splat(0x1p-6F))) >> 20) + eighths;
  Store(__builtin_convertvector(code | (Ints(values) >> 24 & 0x80), Bytes), to);
}

// Writes a head to `to`, padded to whole strips, and returns the scale that it is to be read with.
template <typename Element>
float StoreHead(const float* head, int64_t size, int64_t padded_size, Element* to) {
  if constexpr (kScaled<Element>) {
    // Compared as integers, so that a NaN wins and reaches the output through the scale.
    Ints magnitudes{};
    for (int i = 0; i < size; i += kLanes)
      magnitudes = Max(magnitudes, Ints(LoadUpTo(head + i, size - i)) & 0x7FFFFFFF);
    const float scale = __builtin_bit_cast(float, MaxOfLanes(magnitudes)) / Element::kLargest;
    for (int i = 0; i < padded_size; i += kLanes) {
      StoreCached(scale > 1e-36F ? LoadUpTo(head + i, size - i) / scale : Floats{}, to + i);
    }
    return scale * Element::kUnit;
  } else {
    for (int i = 0; i < padded_size; i += kLanes) StoreCached(LoadUpTo(head + i, size - i), to + i);
    return 1;
  }
}

void WithElement(KvType type, const auto& body) {
  switch (type) {
    case KvType::kF16: return body(uint16_t{});
    case KvType::kF32: return body(float{});
    case KvType::kInt8: return body(Int8{});
    case KvType::kFp8: return body(Fp8{});
  }
}

inline int64_t PaddedSize(int64_t size) { return (size + kStrip - 1) / kStrip * kStrip; }

template <typename Element>
int64_t HeadElements(int64_t key_size, int64_t value_size) {
  return kPageTokens *
         (key_size + PaddedSize(value_size) + (kScaled<Element> ? 2 * sizeof(float) : 0));
}

// One KV head of one sequence.
template <typename Element>
class HeadCache {
 public:
  static HeadCache OfHead(const AttentionOp& op, int sequence, int kv_head) {
    const int64_t size = op.shape.head_size;
    const int64_t head_elements = HeadElements<Element>(size, size);
    return {size, PaddedSize(size), op.batch.pages + op.batch.page_starts[sequence],
            op.shape.kv_heads * head_elements + op.page_gap / kElementBytes,
            reinterpret_cast<Element*>(op.cache) + kv_head * head_elements};
  }

  static HeadCache OfLatents(const auto& op, int64_t size, int sequence) {
    return {0, PaddedSize(size), op.batch.pages + op.batch.page_starts[sequence],
            HeadElements<Element>(0, size) + op.page_gap / kElementBytes,
            reinterpret_cast<Element*>(op.cache)};
  }

  // A chunk of keys in scratch memory, from position 0.
  static HeadCache OfKeys(int64_t size, Element* keys) {
    static constexpr int32_t kInOrder[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    static_assert(sizeof(kInOrder) / sizeof(int32_t) * kPageTokens == kChunkPositions);
    return {size, 0, kInOrder, kPageTokens * size, keys};
  }

  // The key's first element. The next is kPageTokens further.
  Element* Key(unsigned position) const { return Page(position) + position % kPageTokens; }
  // The value's first strip. That from element i is i * kPageTokens further.
  Element* Value(unsigned position) const {
    return Page(position) + kPageTokens * key_size + position % kPageTokens * int64_t{kStrip};
  }

  float* KeyScale(unsigned position) const {
    return reinterpret_cast<float*>(Page(position) + kPageTokens * (key_size + padded_size)) +
           position % kPageTokens;
  }
  float* ValueScale(unsigned position) const { return KeyScale(position) + kPageTokens; }

  const int64_t key_size;
  const int64_t padded_size;  // of a value

 private:
  static constexpr int64_t kElementBytes = sizeof(Element);

  HeadCache(int64_t key_size, int64_t padded_size, const int32_t* pages, int64_t page_elements,
            Element* start)
      : key_size(key_size),
        padded_size(padded_size),
        pages_(pages),
        page_elements_(page_elements),
        start_(start) {}

  Element* Page(unsigned position) const {
    return start_ + pages_[position / kPageTokens] * page_elements_;
  }

  const int32_t* pages_;
  int64_t page_elements_;
  Element* start_;
};

}  // namespace bitsift::cpu::BITSIFT_ISA
