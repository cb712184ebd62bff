// Finds the best logits without a sort. Logits are compared as integer keys, which order NaNs too.

#include <climits>

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

// Adding zero makes the two zeros equal. The lowest key is left for padding.
Ints KeysOf(Floats logits) {
  const auto bits = Ints(logits + 0.0F);
  return Max(bits ^ (bits >> 31 & INT_MAX), Splat(INT_MIN + 1));
}

Ints KeysOf(const float* logits, int count) {
  const Ints keys = KeysOf(LoadUpTo(logits, count));
  return count >= kLanes ? keys : LaneIndexes() < count ? keys : Splat(INT_MIN);
}

// `padded` is a multiple of kLanes.
int CountAtLeast(const int32_t* keys, int padded, int32_t least) {
  Ints counts{};
  for (int i = 0; i < padded; i += kLanes) counts -= Load<Ints>(keys + i) >= least;
  return SumOfLanes(counts);
}

// The key of this rank, counted from 1, by bisection.
int32_t Ranked(const int32_t* keys, int padded, int rank) {
  int64_t least = INT_MIN;
  for (int64_t step = int64_t{1} << 31; step > 0; step /= 2) {
    if (CountAtLeast(keys, padded, least + step) >= rank) least += step;
  }
  return least;
}

// Logits fall into buckets by their id, modulo this.
constexpr int kBuckets = kMaxShortlist;

void FindBucketBests(const float* logits, int vocabulary, int32_t* bests) {
  for (int i = 0; i < kBuckets; i += kLanes) Store(Splat(INT_MIN), bests + i);
  for (int i = 0; i < vocabulary; i += kLanes) {
    int32_t* best = bests + i % kBuckets;
    Store(Max(Load<Ints>(best), KeysOf(logits + i, vocabulary - i)), best);
  }
}

// Calls visit(id, key) for each logit that reaches `least`, in order. It looks only in the buckets
// whose best does.
void ForEachAtLeast(const float* logits, int vocabulary, const int32_t* bests, int32_t least,
                    const auto& visit) {
  int16_t buckets[kBuckets];
  int count = 0;
  for (int bucket = 0; bucket < kBuckets; ++bucket) {
    buckets[count] = bucket;
    count += bests[bucket] >= least ? 1 : 0;
  }
  for (int first = 0; first < vocabulary; first += kBuckets) {
    for (int i = 0; i < count && first + buckets[i] < vocabulary; ++i) {
      const int32_t key = KeysOf(Splat(logits[first + buckets[i]]))[0];
      if (key >= least) visit(first + buckets[i], key);
    }
  }
}

}  // namespace

[[gnu::flatten]] void Shortlist(const ShortlistOp& op, int row, float* scratch) {
  const float* logits = op.logits + int64_t{row} * op.vocabulary;
  auto* keys = reinterpret_cast<int32_t*>(scratch);
  // At least `count` logits, and seldom many more, reach the bucket's best of that rank.
  int32_t bests[kBuckets];
  FindBucketBests(logits, op.vocabulary, bests);
  int found = 0;
  ForEachAtLeast(logits, op.vocabulary, bests, Ranked(bests, kBuckets, op.count),
                 [&](int /*id*/, int32_t key) { keys[found++] = key; });
  while (found % kLanes != 0) keys[found++] = INT_MIN;

  const int32_t last = Ranked(keys, found, op.count);
  int equals_left = op.count - (last < INT_MAX ? CountAtLeast(keys, found, last + 1) : 0);
  int32_t* ids = op.ids + int64_t{row} * op.count;
  ForEachAtLeast(logits, op.vocabulary, bests, last, [&](int id, int32_t key) {
    if (key > last || equals_left-- > 0) *ids++ = id;
  });
}

}  // namespace bitsift::cpu::BITSIFT_ISA
