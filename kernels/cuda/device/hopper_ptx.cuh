// The instructions of sm_90a: bulk copies, their barriers, and wgmma.
#pragma once

#include "kernels/cuda/device/ptx.cuh"

namespace bitsift::gpu {

// Ordinary stores are in the generic proxy and bulk copies in the async one, so a copy of what such
// stores wrote needs a fence between the two (PTX manual, async proxy).
__device__ inline void FenceBeforeBulkCopies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// An mbarrier: a phase ends when it has had its arrivals, and the bytes that were announced.
class PhaseBarrier {
 public:
  // Copies update it through the async proxy, which sees the initialization only after a proxy
  // fence (PTX manual, async proxy). A barrier must follow, for the threads that will use it.
  __device__ void Initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Once all the thread's CopyAsync so far have landed.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  __device__ void ArriveExpecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // A bulk copy whose bytes count for this barrier. Addresses and sizes are multiples of 16.
  __device__ void StartCopy(uint32_t shared, const void* global, uint32_t bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared),
        "l"(global), "r"(bytes), "r"(address())
        : "memory");
  }

  // For the end of a phase whose number has this parity. The copied bytes are then visible to the
  // thread, and to its wgmma, with no further fence (PTX manual, mbarrier.try_wait).
  __device__ void Wait(uint32_t parity) {
    for (uint32_t done = 0; done == 0;) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
          "p;}"
          : "=r"(done)
          : "r"(address()), "r"(parity)
          : "memory");
    }
  }

 private:
  __device__ uint32_t address() const { return SharedAddress(&state_); }

  uint64_t state_;
};

// AddInMemory for four floats.
__device__ inline void AddInMemory(float4* address, float4 values) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
}

// Four neighbouring warps, which issue each wgmma together.
inline constexpr int kWarpgroupThreads = 128;

__device__ inline void SyncWarpgroup() {
  SyncTeam<kWarpgroupThreads, 3>(threadIdx.x / kWarpgroupThreads);
}

// The same, which also tells whether any thread's `vote` is set.
__device__ inline bool AnyOfWarpgroup(bool vote) {
  uint32_t any;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(uint32_t{vote}), "r"(1 + threadIdx.x / kWarpgroupThreads), "n"(kWarpgroupThreads)
      : "memory");
  return any != 0;
}

// A warpgroup gives registers back to its block, or waits to take those that another gave.
template <int Registers>
__device__ void LowerRegistersTo() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ void RaiseRegistersTo() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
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
// Waits for all but the newest `Pending` groups. Only then may their registers be touched, or their
// second operands be overwritten.
template <int Pending>
__device__ void WaitForWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

#define BITSIFT_FOUR(kind, i) kind(sums[i][0]), kind(sums[i][1]), kind(sums[i][2]), kind(sums[i][3])
#define BITSIFT_EIGHT(kind, i) BITSIFT_FOUR(kind, i), BITSIFT_FOUR(kind, i + 1)
#define BITSIFT_ISSUE(instruction, registers, flag, options, ...)              \
  asm volatile("{.reg .pred p; setp.ne.u32 p, " flag                           \
               ", 0; wgmma.mma_async.sync.aligned." instruction                \
               " {%0, %1, %2, %3, %4, %5, %6, %7" registers ", p" options ";}" \
               : __VA_ARGS__                                                   \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(uint32_t{accumulate}))
#define BITSIFT_WGMMA(types, options, kind)                                                    \
  if constexpr (Tokens == 16) {                                                                \
    BITSIFT_ISSUE("m64n16" types, "}, {%8, %9, %10, %11}, %12", "%13", options,                \
                  BITSIFT_EIGHT(kind, 0));                                                     \
  } else if constexpr (Tokens == 32) {                                                         \
    BITSIFT_ISSUE("m64n32" types,                                                              \
                  ", %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20", "%21", \
                  options, BITSIFT_EIGHT(kind, 0), BITSIFT_EIGHT(kind, 2));                    \
  } else {                                                                                     \
    BITSIFT_ISSUE("m64n64" types,                                                              \
                  ", %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, "     \
                  "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, "  \
                  "%36",                                                                       \
                  "%37", options, BITSIFT_EIGHT(kind, 0), BITSIFT_EIGHT(kind, 2),              \
                  BITSIFT_EIGHT(kind, 4), BITSIFT_EIGHT(kind, 6));                             \
  }

// Starts sums += a * b, or sums = a * b, for 16, 32 or 64 tokens and 32 bytes of each. A warp's `a`
// and `sums` are those of several Mma or MmaBytes side by side.
template <typename Operand, int Tokens, typename Sum>
__device__ void Wgmma(uint4 a, uint64_t b, Sum (*sums)[4], bool accumulate) {
  if constexpr (std::is_same_v<Operand, __half>) {
    BITSIFT_WGMMA("k16.f32.f16.f16", ", 1, 1, 0", "+f")
  } else if constexpr (std::is_same_v<Operand, __nv_bfloat16>) {
    BITSIFT_WGMMA("k16.f32.bf16.bf16", ", 1, 1, 0", "+f")
  } else if constexpr (std::is_same_v<Sum, float>) {
    BITSIFT_WGMMA("k32.f32.e4m3.e4m3", ", 1, 1", "+f")
  } else {
    BITSIFT_WGMMA("k32.s32.s8.s8", "", "+r")
  }
}

#undef BITSIFT_WGMMA
#undef BITSIFT_ISSUE
#undef BITSIFT_EIGHT
#undef BITSIFT_FOUR

}  // namespace bitsift::gpu
