#include "server/model/load/state_layout.h"

#include <set>

#include "kernels/random.h"
#include "tests/testing.h"

namespace bitsift::model {
namespace {

// The last of every six layers sees everything, and the others a window of 1,024.
std::vector<BlockPages> GemmaLayers(int layers) {
  std::vector<BlockPages> blocks(layers, {1024, 4096});
  for (int layer = 5; layer < layers; layer += 6) blocks[layer].window = 0;
  return blocks;
}

TEST(StateLayout, EveryGemma3TakesLittleMoreThanItsLayersNeed) {
  constexpr int kContext = 32768;
  for (const int layers : {6, 18, 26, 34, 48, 62}) {
    const std::vector<BlockPages> blocks = GemmaLayers(layers);
    double least = 0;
    for (const auto& [window, bytes] : blocks)
      least += static_cast<double>(bytes) * (window > 0 ? window : kContext) / kPageTokens;
    const StateLayout layout = LayOutState(blocks, kContext);
    EXPECT_LE(PagesForContext(layout.groups, kContext) * layout.page_bytes(), 1.15 * least)
        << layers << " layers";
    // And so do short sequences, to which windows make no difference.
    EXPECT_LE(PagesForContext(layout.groups, 1) * layout.page_bytes(), 1.08 * layers * 4096)
        << layers << " layers";
  }
}

TEST(StateLayout, WindowsThatCoverTheContextMakeOneGroup) {
  const StateLayout layout = LayOutState(GemmaLayers(26), 1024);
  EXPECT_THAT(layout.groups, testing::ElementsAre(StateSpec{}));
  EXPECT_EQ(layout.page_bytes(), 26 * 4096);
}

TEST(StateLayout, NoTwoBlocksOfAGroupShareALane) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    std::vector<BlockPages> blocks(1 + RandomBits(seed, 0) % 40);
    for (size_t i = 0; i < blocks.size(); ++i) {
      const uint64_t bits = RandomBits(seed, i + 1);
      blocks[i] = {static_cast<int>(bits % 3 * 100), int64_t{256} << (bits / 3 % (1 + seed % 3))};
    }
    const StateLayout layout = LayOutState(blocks, 4096);
    ASSERT_EQ(layout.places.size(), blocks.size());
    std::set<std::pair<int, int>> taken;
    for (size_t i = 0; i < blocks.size(); ++i) {
      const auto [group, lane] = layout.places[i];
      EXPECT_TRUE(taken.emplace(group, lane).second) << "seed " << seed;
      EXPECT_EQ(layout.groups.at(group).window, blocks[i].window);
      EXPECT_EQ(layout.lane_bytes.at(lane), blocks[i].page_bytes);
    }
  }
}

}  // namespace
}  // namespace bitsift::model
