// More tests of every back end: the gates and norms that follow a recurrence or attention.

#include <cmath>

#include "kernels/quant/float_formats.h"
#include "tests/kernels/device_data.h"
#include "tests/kernels/tolerance.h"

namespace bitsift {
namespace {

constexpr int kGatedTokens = 3;

// Gates within [-20, 20), which start `offset` floats past an aligned address.
const float* PutGates(DeviceData& data, int64_t count, int offset) {
  return data.Put(RandomFloats(count + offset, 2, -20, 20)) + offset;
}

testing::AssertionResult NearInUnitsOfTheLastPlace(const std::vector<float>& actual,
                                                   const std::vector<float>& expected,
                                                   double units) {
  return AllNear(actual, expected,
                 [&](size_t i) { return units * 0x1p-24 * std::abs(expected[i]); });
}

}  // namespace

TEST_P(BackendTest, GatesMatchTheReference) {
  struct Layout {
    int64_t width;
    int64_t span;
    int64_t gate_stride;
  };
  const auto solve = [](Backend& device, const Layout& layout, GateFunction function) {
    const auto [width, span, stride] = layout;
    DeviceData data(device);
    const GateOp op{kGatedTokens,
                    width,
                    data.Put(RandomFloats(kGatedTokens * width, 1)),
                    PutGates(data, (kGatedTokens - 1) * stride + width / span, stride % 4),
                    stride,
                    span,
                    function};
    ReserveAndRun(device, op);
    return data.Get(op.values, kGatedTokens * width);
  };
  for (const Layout& layout : {Layout{1, 1, 1},
                               {1031, 1, 1033},
                               {2048, 1, 4096},
                               {456, 24, 21},
                               {35, 7, 5},
                               {40, 1, 0},
                               {1100, 1100, 0}}) {
    for (const GateFunction function :
         {GateFunction::kIdentity, GateFunction::kSigmoid, GateFunction::kSoftplus}) {
      EXPECT_TRUE(NearInUnitsOfTheLastPlace(solve(*backend, layout, function),
                                            solve(*reference, layout, function), 8))
          << layout.width << " " << static_cast<int>(function);
    }
  }
}

TEST_P(BackendTest, HugeGatesSaturate) {
  const auto apply = [&](GateFunction function) {
    DeviceData data(*backend);
    const GateOp op{
        1, 3, data.Put<float>({1, 1, 1}), data.Put<float>({-1e30F, 1e30F, kNan}), 0, 1, function};
    ReserveAndRun(*backend, op);
    return data.Get(op.values, op.width);
  };
  const auto zero = testing::FloatNear(0, 1e-37F);
  EXPECT_THAT(apply(GateFunction::kSigmoid), testing::ElementsAre(zero, 1, testing::IsNan()));
  EXPECT_THAT(apply(GateFunction::kSoftplus), testing::ElementsAre(zero, 1e30F, testing::IsNan()));
}

TEST_P(BackendTest, GatedNormsMatchTheReference) {
  const auto solve = [](Backend& device, GatedNormOp op) {
    DeviceData data(device);
    op.values = data.Put(RandomFloats(op.tokens * op.width, 1));
    op.gates = PutGates(data, (op.tokens - 1) * op.gate_stride + op.width, op.gate_stride % 4);
    op.norm = {NormKind::kRms, 1e-2F,
               data.Put(RandomFloats(op.shares_weights ? op.group : op.width, 3, 0.5F, 2))};
    ReserveAndRun(device, op);
    return data.Get(op.values, op.tokens * op.width);
  };
  for (const auto& [group, groups] :
       {std::pair{8L, 1}, {24, 5}, {128, 9}, {264, 2}, {512, 3}, {1032, 2}, {8200, 1}}) {
    for (const int variant : {0, 1, 2, 3}) {
      const GatedNormOp op{.tokens = kGatedTokens,
                           .width = group * groups,
                           .group = group,
                           .gate_stride = group * groups + 3L * variant,
                           .gates_first = variant % 2 == 1,
                           .shares_weights = variant / 2 == 1};
      // The sum of squares rounds at each addition, and a few more roundings follow.
      EXPECT_TRUE(NearInUnitsOfTheLastPlace(solve(*backend, op), solve(*reference, op),
                                            std::sqrt(group) + 12))
          << group << " " << variant;
    }
  }
}

TEST_P(BackendTest, ANormThatReplacesItsOutputDoesNotReadIt) {
  const auto solve = [](Backend& device, int64_t width) {
    DeviceData data(device);
    const AddNormedOp op{kGatedTokens,
                         width,
                         data.Put(RandomFloats(kGatedTokens * width, 1)),
                         {NormKind::kRms, 1e-2F, data.Put(RandomFloats(width, 2))},
                         data.Put(std::vector(kGatedTokens * width, kNan)),
                         false};
    ReserveAndRun(device, op);
    return data.Get(op.output, kGatedTokens * width);
  };
  for (const int64_t width : {7, 1032}) {
    EXPECT_TRUE(NearInUnitsOfTheLastPlace(solve(*backend, width), solve(*reference, width),
                                          std::sqrt(width) + 4))
        << width;
  }
}

}  // namespace bitsift
