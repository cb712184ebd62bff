// Each way in which the GPU can run a GEMM, and the forms in which it keeps scales.

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstring>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/weights/common_formats.h"
#include "kernels/cuda/weights/packed_weights.h"
#include "kernels/gpu_backend.h"
#include "kernels/quant/float_formats.h"
#include "tests/kernels/cuda/gpu_fixture.h"
#include "tests/kernels/problems.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {
namespace {

using gpu::GemmKernel;
using gpu::KernelChoice;

class GpuGemmTest : public GpuFixture {
 protected:
  gpu::Queue DescribeGpu() const {
    gpu::Queue queue{.uses = AsGpu(*backend)->fast_paths()};
    cudaDeviceGetAttribute(&queue.multiprocessors, cudaDevAttrMultiProcessorCount, 0);
    return queue;
  }

  // Twice, since a kernel must leave its counters as it found them.
  void ExpectRight(const LinearCase& spec, const std::vector<KernelChoice>& choices) {
    const std::vector<float> expected = Solve<LinearProblem>(*reference, spec);
    double squares = 0;
    for (const float value : expected) squares += double{value} * value;
    const double tolerance = kDeviations * RelativeError(Arithmetic::k16Bit, spec) *
                             std::sqrt(squares / static_cast<double>(expected.size()));
    const LinearProblem problem(*backend, spec);
    for (const KernelChoice& choice : choices) {
      SCOPED_TRACE(testing::Message() << NameOf(choice) << " for " << spec.tokens << " tokens of "
                                      << FormatName(spec.matrices[0].format));
      const auto forced = Require(CreateCudaBackend(0, {.forced = choice}));
      const auto run = [&] {
        DeviceData data(*forced);
        LinearOp op = problem.op();
        op.output = data.Put(std::vector(expected.size(), kNan));
        ReserveAndRun(*forced, op);
        return data.Get(op.output, std::ssize(expected));
      };
      const std::vector<float> actual = run();
      EXPECT_TRUE(AllNear(actual, expected, [&](size_t) { return tolerance; }));
      if (choice.splits != 1) {
        EXPECT_EQ(run(), actual);
      }
    }
  }
};

// An odd number of tiles, and of blocks of rows, none of them full.
TEST_F(GpuGemmTest, EveryCandidateOfTheTunerMatchesTheReference) {
  constexpr QuantFormat kFormat{Codec::kInt4, 128};
  for (const int tokens : {1, 5, 13, 31, 70, 140}) {
    const int64_t columns = tokens <= 16 ? 4130 : 1050;
    const int64_t rows = tokens <= 16 ? 70 : 270;
    ExpectRight({"", tokens, columns, {{kFormat, rows}, {kFormat, 9}}},
                gpu::Candidates(DescribeGpu(), {kFormat, rows + 9, columns, tokens}));
  }
}

TEST_F(GpuGemmTest, EachCommonFormatHasEveryTile) {
  for (const QuantFormat format : gpu::kCommonFormats) {
    ExpectRight({"", 20, 600, {{format, 20}}},
                {{GemmKernel::kHopper, 16, 1}, {GemmKernel::kTiled, 32, 1}});
    ExpectRight({"", 129, 300, {{format, 20}}}, {{GemmKernel::kHopper, 256, 1}});
  }
}

// There are more tiles than multiprocessors, and a last wave that is not full.
TEST_F(GpuGemmTest, PersistentBlocksTakeSeveralTiles) {
  const int64_t multiprocessors = DescribeGpu().multiprocessors;
  constexpr QuantFormat kFormat{Codec::kInt4, 32};
  ExpectRight({"", 1, 70, {{kFormat, 32 * (4 * multiprocessors + 1)}}},
              {{GemmKernel::kSmallBatch, 8, 1, 1}, {GemmKernel::kSmallBatch, 8, 1, 2}});
  ExpectRight({"", 11, 300, {{kFormat, 64 * (multiprocessors + 1)}}},
              {{GemmKernel::kSmallBatch, 16, 1, 1}});
  ExpectRight({"", 17, 500, {{kFormat, 64 * (multiprocessors + 6)}}},
              {{GemmKernel::kHopper, 16, gpu::kStreamK}});
}

// Blocks have a whole round and a short one, and a warp's share spans two items. With 16-bit
// weights, a GPU with 100 KB of shared memory has room only for shorter rounds.
TEST_F(GpuGemmTest, WarpsShareRoundsOfItems) {
  const int64_t rows = int64_t{32} * (10 * DescribeGpu().multiprocessors + 1);
  for (const int tokens : {1, 3})
    ExpectRight({"", tokens, 136, {{{Codec::kInt4, 32}, rows}}},
                {{GemmKernel::kSmallBatch, 8, 1, 1}});
  for (const int tokens : {8, 16})
    ExpectRight({"", tokens, 136, {{{Codec::kF16}, rows}}},
                {{GemmKernel::kSmallBatch, tokens, 1, 1}});
}

TEST_F(GpuGemmTest, OneTokenMayBeLongerThanItsBlocksKeepInRegisters) {
  for (const int64_t columns : {28672, 40000}) {
    ExpectRight({"", 1, columns, {{{Codec::kInt4, 32}, 100}}, NormKind::kRms},
                {{GemmKernel::kSmallBatch, 8, 1}});
  }
}

// Each row has a large scale, and then the given one.
QuantMatrix WithBf16Scales(float second_scale) {
  QuantMatrix matrix = QuantMatrix::Random({Codec::kInt4, 32, ScaleType::kBf16}, 16, 64, 1, 1);
  for (int row = 0; row < matrix.rows(); ++row) {
    matrix.mutable_scales(row)[0] = FloatToBf16(0x1.fep30F);
    matrix.mutable_scales(row)[1] = FloatToBf16(second_scale);
  }
  return matrix;
}

TEST_F(GpuGemmTest, WideScalesBecomeF16OnlyIfNoWeightChanges) {
  for (const auto& [scale, type] :
       {std::pair{0x1.fep14F, ScaleType::kF16}, {0x1.fep13F, ScaleType::kBf16}}) {
    const QuantMatrix matrix = WithBf16Scales(scale);
    const auto packed = Require(backend->Pack(matrix));
    EXPECT_EQ(gpu::PackedWeights::FormatOf(packed.get()).scale_type, type);
    DeviceData data(*backend);
    float* output = data.Put(std::vector<float>(64));
    ReserveAndRun(*backend, GatherRowsOp{packed.get(), 1, data.Put(std::vector{9}), false, output});
    std::vector<float> expected(64);
    matrix.DecodeRow(9, expected);
    EXPECT_EQ(data.Get(output, 64), expected);
  }
}

TEST_F(GpuGemmTest, MatricesOfOneFormatMayBeKeptInTwo) {
  const auto multiply = [](Backend& device) {
    const auto narrow = Require(device.Pack(WithBf16Scales(0x1p30F)));
    const auto wide = Require(device.Pack(WithBf16Scales(0x1p-30F)));
    DeviceData data(device);
    const LinearOp op{.tokens = 1,
                      .input = data.Put(std::vector(64, 1.0F)),
                      .weights = {narrow.get(), wide.get()},
                      .output = data.Put(std::vector(32, kNan))};
    ReserveAndRun(device, op);
    return data.Get(op.output, 32);
  };
  const std::vector<float> expected = multiply(*reference);
  const float peak = std::abs(std::ranges::max(expected, {}, [](float x) { return std::abs(x); }));
  EXPECT_THAT(multiply(*backend), testing::Pointwise(testing::FloatNear(0x1p-9F * peak), expected));
}

}  // namespace
}  // namespace bitsift
