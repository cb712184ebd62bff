// The instructions of sm_90a: bulk copies, their barriers, and wgmma.
#pragma once

#include "kernels/cuda/device/ptx.cuh"

namespace bitsift::gpu {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Ordinary stores are in the generic proxy and bulk copies in the async one, so a copy of what such
// stores wrote needs a fence between the two (PTX manual, async proxy).
__device__ inline void FenceBeforeBulkCopies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Tells when one bulk copy after another has landed.
class CopyBarrier {
 public:
  // The copies update it through the async proxy, which sees the initialization only after a proxy
  // fence (PTX manual, async proxy). A block barrier must follow, for the threads that will wait.
  __device__ void Initialize() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(SharedAddress(&state_)) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // For one thread. Both addresses and the size are multiples of 16.
  __device__ void StartCopy(void* shared, const void* global, uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(&state_)),
        "r"(bytes)
        : "memory");
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(SharedAddress(shared)),
        "l"(global), "r"(bytes), "r"(SharedAddress(&state_))
        : "memory");
  }

  // For a copy whose number has this parity. Its bytes are then visible to the thread, and to its
  // wgmma, with no further fence (PTX manual, mbarrier.try_wait).
  __device__ void Wait(uint32_t parity) {
    for (uint32_t done = 0; done == 0;) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
          "p;}"
          : "=r"(done)
          : "r"(SharedAddress(&state_)), "r"(parity)
          : "memory");
    }
  }

 private:
  uint64_t state_;
};

// Four neighbouring warps, which issue each wgmma together.
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWgmmaTokens = 64;

__device__ inline void SyncWarpgroup() {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / kWarpgroupThreads), "n"(kWarpgroupThreads)
               : "memory");
}

// Describes a second operand whose tokens have `RowBytes` each, 64 or 128, swizzled over that
// width. Eight tokens start at a multiple of their size.
template <int RowBytes>
__device__ uint64_t DescribeOperand(uint32_t address) {
  constexpr uint64_t kSwizzle = RowBytes == 128 ? 1 : 2;
  return kSwizzle << 62 | uint64_t{8 * RowBytes / 16} << 32 | 1 << 16 | address / 16 % (1 << 14);
}

// Keeps the compiler from moving a register's reads or writes past the wgmma fences around it.
__device__ inline void Pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void Pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void Pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// Must come between a write to the registers of operands or sums and the wgmma that reads them (PTX
// manual, wgmma.fence).
__device__ inline void FenceWgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void CommitWgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// Only after this may those registers be touched, or the second operand be overwritten.
__device__ inline void WaitForWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#define BITSIFT_FOUR(kind, i) kind(sums[i][0]), kind(sums[i][1]), kind(sums[i][2]), kind(sums[i][3])
#define BITSIFT_WGMMA(types, options, kind)                                                        \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64" types   \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "          \
               "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " \
               "{%32, %33, %34, %35}, %36, p" options ";}"                                         \
               : BITSIFT_FOUR(kind, 0), BITSIFT_FOUR(kind, 1), BITSIFT_FOUR(kind, 2),              \
                 BITSIFT_FOUR(kind, 3), BITSIFT_FOUR(kind, 4), BITSIFT_FOUR(kind, 5),              \
                 BITSIFT_FOUR(kind, 6), BITSIFT_FOUR(kind, 7)                                      \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(uint32_t{accumulate}))

// Starts sums += a * b, or sums = a * b, for 64 tokens and 32 bytes of each. A warp's `a` and
// `sums` are those of eight Mma or MmaBytes side by side.
template <typename Operand, typename Sum>
__device__ void Wgmma(uint4 a, uint64_t b, Sum (*sums)[4], bool accumulate) {
  if constexpr (std::is_same_v<Operand, __half>) {
    BITSIFT_WGMMA("k16.f32.f16.f16", ", 1, 1, 0", "+f");
  } else if constexpr (std::is_same_v<Operand, __nv_bfloat16>) {
    BITSIFT_WGMMA("k16.f32.bf16.bf16", ", 1, 1, 0", "+f");
  } else if constexpr (std::is_same_v<Sum, float>) {
    BITSIFT_WGMMA("k32.f32.e4m3.e4m3", ", 1, 1", "+f");
  } else {
    BITSIFT_WGMMA("k32.s32.s8.s8", "", "+r");
  }
}

#undef BITSIFT_WGMMA
#undef BITSIFT_FOUR

}  // namespace bitsift::gpu
