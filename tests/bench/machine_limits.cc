// Measures how fast this machine's threads can read memory and multiply bytes, and prints JSON.
//
//   machine_limits THREADS MEGABYTES
//
// Each figure is the best of several ways to do the work, so that no kernel should exceed it. If
// BITSIFT_CPU_KERNELS forces the kernels of 256 bits, the arithmetic is of that width too.

#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "kernels/host_backend.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace bitsift {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int kPasses = 3;
// Enough that waking the threads does not count.
constexpr int64_t kBytesInAPass = 1 << 30;

// The fewest seconds that all threads together take for work(thread).
double TimePass(int threads, absl::FunctionRef<void(int)> work) {
  std::barrier together(threads);
  double fewest = std::numeric_limits<double>::infinity();
  const auto run = [&](int thread) {
    for (int pass = 0; pass < kPasses; ++pass) {
      together.arrive_and_wait();
      const auto start = std::chrono::steady_clock::now();
      work(thread);
      together.arrive_and_wait();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      if (thread == 0) fewest = std::min(fewest, taken.count());
    }
  };
  std::vector<std::jthread> others;
  for (int thread = 1; thread < threads; ++thread) others.emplace_back(run, thread);
  run(0);
  return fewest;
}

// One load brings in a whole line, and leaves the processor room to have the most in flight.
void Read(const std::byte* memory, int64_t bytes, int streams, int64_t ahead) {
  const int64_t length = bytes / streams / kLineBytes * kLineBytes;
  for (int64_t i = 0; i < length; i += kLineBytes) {
    for (int stream = 0; stream < streams; ++stream) {
      const volatile std::byte* line = memory + stream * length + i;
      __builtin_prefetch(const_cast<const std::byte*>(line) + ahead);
      [[maybe_unused]] const std::byte first = *line;
    }
  }
}

double ReadBytesPerSecond(int threads, std::span<const std::byte> memory) {
  const int64_t share = std::ssize(memory) / threads;
  const int64_t repeats = CeilDiv(kBytesInAPass, std::ssize(memory));
  double best = 0;
  for (const int streams : {1, 2, 4, 8}) {
    for (const int64_t ahead : {0, 2048}) {
      const double seconds = TimePass(threads, [&](int thread) {
        for (int64_t i = 0; i < repeats; ++i) Read(&memory[thread * share], share, streams, ahead);
      });
      best = std::max(best, static_cast<double>(share * threads * repeats) / seconds);
    }
  }
  return best;
}

#ifdef __x86_64__

constexpr int kChains = 12;  // independent sums, to cover the instructions' latency
constexpr int64_t kRounds = 4'000'000;

[[gnu::target("avx512f,avx512vnni")]] void MultiplyWithVnni() {
  __m512i sums[kChains] = {};
  const __m512i bytes = _mm512_set1_epi32(0x01020304);
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll kChains
    for (__m512i& sum : sums) asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(bytes));
  }
}

[[gnu::target("avx2,avxvnni")]] void MultiplyWithAvxVnni() {
  __m256i sums[kChains] = {};
  const __m256i bytes = _mm256_set1_epi32(0x01020304);
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll kChains
    for (__m256i& sum : sums) asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(bytes));
  }
}

// Without VNNI, this is the only instruction that multiplies bytes. The sums are left out.
[[gnu::target("avx2")]] void MultiplyWithAvx2() {
  __m256i products[kChains] = {};
  const __m256i bytes = _mm256_set1_epi32(0x01020304);
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll kChains
    for (__m256i& product : products)
      asm volatile("vpmaddubsw %1, %1, %0" : "=x"(product) : "x"(bytes));
  }
}

// A multiplication and an addition count as two.
double OperationsPerSecond(int threads) {
  const char* variable = std::getenv("BITSIFT_CPU_KERNELS");
  const std::string_view forced = variable != nullptr ? variable : "";
  const auto rate = [threads](void (*multiply)(), int bytes) {
    const double seconds = TimePass(threads, [multiply](int /*thread*/) { multiply(); });
    return 2.0 * bytes * kChains * kRounds * threads / seconds;
  };
  if (forced != "avx2") {
    if (forced != "avxvnni" && __builtin_cpu_supports("avx512vnni"))
      return rate(MultiplyWithVnni, 64);
    if (__builtin_cpu_supports("avxvnni")) return rate(MultiplyWithAvxVnni, 32);
  }
  return __builtin_cpu_supports("avx2") ? rate(MultiplyWithAvx2, 32) : 0;
}

#else

double OperationsPerSecond(int /*threads*/) { return 0; }

#endif

}  // namespace
}  // namespace bitsift

int main(int argc, char** argv) {
  int threads = 0;
  int megabytes = 0;
  if (argc != 3 || !absl::SimpleAtoi(argv[1], &threads) || !absl::SimpleAtoi(argv[2], &megabytes) ||
      threads < 1 || megabytes < 1) {
    std::fputs("Usage: machine_limits THREADS MEGABYTES\n", stderr);
    return 2;
  }
  const size_t bytes = megabytes * size_t{1'000'000};
  const absl::StatusOr<bitsift::Buffer> memory = bitsift::AllocateHostPages(bytes);
  if (!memory.ok()) {
    std::fprintf(stderr, "%s\n", memory.status().ToString().c_str());
    return 1;
  }
  madvise(memory->get(), bytes, MADV_HUGEPAGE);
  std::memset(memory->get(), 1, bytes);
  std::printf("{\"read_bytes_per_s\": %.0f, \"int8_operations_per_s\": %.0f}\n",
              bitsift::ReadBytesPerSecond(threads, {memory->get(), bytes}),
              bitsift::OperationsPerSecond(threads));
}
