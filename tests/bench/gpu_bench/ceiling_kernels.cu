#include <stdexcept>

#include "kernels/cuda/device/launch.cuh"
#include "tests/bench/gpu_bench/ceiling_kernels.h"

namespace bitsift::bench {
namespace {

// A linear congruential step with a full period modulo every power of two.
__device__ unsigned Scramble(unsigned x) { return x * 1664525 + 1013904223; }

__global__ void LinkLines(unsigned* words, unsigned lines) {
  const unsigned step = gridDim.x * blockDim.x;
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < lines * kLineWords; i += step)
    words[i] = i % kLineWords == 0 ? Scramble(i / kLineWords) % lines : Scramble(i * i);
}

__global__ void Chase(const unsigned* words, int hops, unsigned* cursor) {
  unsigned line = *cursor;
  for (int i = 0; i < hops; ++i) line = __ldcg(words + line * kLineWords);
  *cursor = line;
}

template <int Loads>
__global__ __launch_bounds__(kReadThreads, 1) void Read(const uint4* quads, Reading reading,
                                                        unsigned* sink) {
  unsigned mixed = 0;
  for (int pass = 0; pass < reading.passes; ++pass) {
    const uint4* next = quads + blockIdx.x * kReadThreads * Loads + threadIdx.x;
#pragma unroll 1
    for (int round = 0; round < reading.rounds; ++round) {
      uint4 loaded[Loads];
#pragma unroll
      for (int i = 0; i < Loads; ++i) loaded[i] = __ldcg(next + i * kReadThreads);
#pragma unroll
      for (const uint4& quad : loaded) mixed += quad.x ^ quad.y ^ quad.z ^ quad.w;
      next += gridDim.x * kReadThreads * Loads;
    }
  }
  if (mixed == 0x9E3779B9) atomicAdd(sink, 1);
}

__global__ void Empty() { gpu::AwaitEarlierKernels(); }

__global__ void Fences(volatile unsigned* word, int count) {
  for (int i = 0; i < count; ++i) {
    *word = i;
    __threadfence();
  }
}

__global__ void Atomics(unsigned* word, int count) {
  unsigned last = 1;
  for (int i = 0; i < count; ++i) last = atomicAdd(word, last);
}

gpu::Grid GridOf(int blocks, int threads) { return {dim3(blocks), dim3(threads), 0, false}; }

}  // namespace

void LaunchLinkLines(const gpu::Queue& queue, unsigned* words, unsigned lines) {
  gpu::Launch(queue, GridOf(queue.multiprocessors, 1024), LinkLines, words, lines);
}

void LaunchChase(const gpu::Queue& queue, const unsigned* words, int hops, unsigned* cursor) {
  gpu::Launch(queue, GridOf(1, 1), Chase, words, hops, cursor);
}

void LaunchRead(const gpu::Queue& queue, const unsigned* words, const Reading& reading,
                unsigned* sink) {
  const auto launch = [&](auto* kernel) {
    gpu::Launch(queue, GridOf(reading.blocks, kReadThreads), kernel,
                reinterpret_cast<const uint4*>(words), reading, sink);
  };
  switch (reading.loads) {
    case 1: return launch(Read<1>);
    case 2: return launch(Read<2>);
    case 4: return launch(Read<4>);
    case 8: return launch(Read<8>);
    case 16: return launch(Read<16>);
    default: throw std::runtime_error("a thread has 1, 2, 4, 8 or 16 loads in flight");
  }
}

void LaunchEmpty(const gpu::Queue& queue) {
  gpu::Launch(queue, {dim3(queue.multiprocessors), dim3(kReadThreads)}, Empty);
}

void LaunchFences(const gpu::Queue& queue, unsigned* word, int count) {
  gpu::Launch(queue, GridOf(1, 1), Fences, word, count);
}

void LaunchAtomics(const gpu::Queue& queue, unsigned* word, int count) {
  gpu::Launch(queue, GridOf(1, 1), Atomics, word, count);
}

}  // namespace bitsift::bench
