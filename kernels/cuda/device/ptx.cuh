// The instructions that CUDA C++ has no plain name for.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace bitsift::gpu {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Two 16-bit numbers in a register, the first in the low half.
using Pair = uint32_t;

__device__ inline __half2 AsHalves(Pair pair) { return reinterpret_cast<const __half2&>(pair); }
__device__ inline Pair AsPair(__half2 halves) { return reinterpret_cast<const Pair&>(halves); }

template <typename Operand>
__device__ float2 Widen(Pair pair) {
  if constexpr (std::is_same_v<Operand, __half>) {
    return __half22float2(AsHalves(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

// The nearest finite f16, so that one huge value does not turn a sum into NaN. NaN stays NaN.
__device__ inline __half SaturateToHalf(float value) {
  constexpr float kLargest = 65504;
  return __float2half_rn(fabsf(value) > kLargest ? copysignf(kLargest, value) : value);
}

// (bits & mask) | fill. The compiler would spend two instructions on two constants.
__device__ inline uint32_t MaskAndFill(uint32_t bits, uint32_t mask, uint32_t fill) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(fill));
  return result;
}

// The bits of `a` where the mask is set, and those of `b` elsewhere.
__device__ inline uint32_t SelectBits(uint32_t a, uint32_t b, uint32_t mask) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
  return result;
}

// sums += a * b on the tensor cores, for a of 16 x 16 and b of 16 x 8. With g = lane / 4 and
// t = lane % 4, and in units of pairs along the inner dimension, a lane holds
//   a:     (row g, t), (row g + 8, t), (row g, t + 4), (row g + 8, t + 4)
//   b:     (t, column g), (t + 4, column g)
//   sums:  columns 2t and 2t + 1 of row g, then of row g + 8.
template <typename Operand>
__device__ void Mma(const Pair (&a)[4], Pair b0, Pair b1, float (&sums)[4]) {
#define BITSIFT_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Operand, __half>) {
    BITSIFT_MMA("f16");
  } else {
    BITSIFT_MMA("bf16");
  }
#undef BITSIFT_MMA
}

// The same over an inner dimension of 32, where a lane holds elements 8t to 8t + 7 of rows g and
// g + 8 of a, and of column g of b. A sum does not care about the order of its terms, so both
// operands come straight from 16-byte loads of row-major data.
template <typename Operand>
__device__ void MmaOctets(uint4 upper, uint4 lower, uint4 b, float (&sums)[4]) {
  Mma<Operand>({upper.x, lower.x, upper.y, lower.y}, b.x, b.y, sums);
  Mma<Operand>({upper.z, lower.z, upper.w, lower.w}, b.z, b.w, sums);
}

// The same in 8 bits, for a of 16 x 32 and b of 32 x 8, with four elements in place of each pair:
// int8 for integer sums, and E4M3, which came with sm_89, for floats.
__device__ inline void MmaBytes(uint4 a, uint32_t b0, uint32_t b1, int (&sums)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

__device__ inline void MmaBytes(uint4 a, uint32_t b0, uint32_t b1, float (&sums)[4]) {
#if __CUDA_ARCH__ >= 890
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// The thread's warp, in a block that has only an x. The shuffle tells the compiler that all the
// lanes agree, so what follows from it takes no divergent branches.
__device__ inline int WarpIndex() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// Hides how a value was worked out, so that it stays in a register. The compiler would otherwise
// work it out again in every turn of a loop.
template <typename T>
__device__ T Opaque(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

__device__ inline unsigned LoadAcquire(const unsigned* address) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// A release and an acquire. Returns the count before, and sets it back to zero if that was `last`.
__device__ inline unsigned CountArrival(unsigned* count, unsigned last) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(count), "r"(last)
               : "memory");
  return before;
}

// Reads nothing, so it may come before AwaitEarlierKernels whoever writes the line.
__device__ inline void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Adds to a float without waiting for its old value.
__device__ inline void AddInMemory(float* address, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
}

// A barrier for one of a block's teams of warps. Its number is a constant, as a block otherwise
// reserves all 16, and sm_120 has only 24 in a multiprocessor. Number 0 is that of __syncthreads.
template <int Threads, int Teams>
__device__ void SyncTeam(int team) {
  if (team == Teams - 1) asm volatile("bar.sync %0, %1;" ::"n"(Teams), "n"(Threads) : "memory");
  if constexpr (Teams > 1) SyncTeam<Threads, Teams - 1>(team);
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <typename T>
__device__ T* AtSharedAddress(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Lanes 0 to 7 each name a row of eight 16-bit numbers in shared memory. Lane 4g + t gets number g
// of rows 2t and 2t + 1.
__device__ inline uint32_t LoadTransposed(uint32_t row) {
  uint32_t two;
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
               : "=r"(two)
               : "r"(row)
               : "memory");
  return two;
}

// Starts a copy from global to shared memory, which takes no register while it is in flight.
// Copies of 16 bytes bypass the L1 cache.
template <typename T>
__device__ void CopyAsync(T* shared, const T* global) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global)
                 : "memory");
  } else {
    static_assert(sizeof(T) == 4);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(global) : "memory");
  }
}

// The same for 16 bytes, at `Offset` from both addresses.
template <int Offset>
__device__ void CopyAsyncAt(uint32_t shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0+%2], [%1+%2], 16;" ::"r"(shared), "l"(global),
               "n"(Offset)
               : "memory");
}

// With no branch: the assembler pads each branch's first copy with no-ops.
template <int Offset>
__device__ void CopyAsyncIf(bool wanted, uint32_t shared, const void* global) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0+%2], [%1+%2], 16;}" ::
          "r"(shared),
      "l"(global), "n"(Offset), "r"(uint32_t{wanted})
      : "memory");
}

// base + index * stride, in one instruction.
__device__ inline const std::byte* Indexed(const std::byte* base, uint32_t index, uint32_t stride) {
  const std::byte* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride), "l"(base));
  return address;
}

// Closes a group of this thread's copies, which may be empty.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `Pending` groups. Other threads see the data only after
// a barrier that follows the wait.
template <int Pending>
__device__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace bitsift::gpu
