#include "server/model/load/state_layout.h"

#include "kernels/random.h"
#include "tests/testing.h"

namespace bitsift::model {
namespace {

// The last of every six layers sees everything, and the others a window of 1,024.
std::vector<LayerState> GemmaLayers(int layers) {
  std::vector<LayerState> blocks(layers, {1024, 4096});
  for (int layer = 5; layer < layers; layer += 6) blocks[layer].window = 0;
  return blocks;
}

TEST(StateLayout, EveryGemma3TakesLittleMoreThanItsLayersNeed) {
  constexpr int kContext = 32768;
  for (const int layers : {6, 18, 26, 34, 48, 62}) {
    const std::vector<LayerState> blocks = GemmaLayers(layers);
    double least = 0;
    for (const auto& [window, bytes, floats] : blocks)
      least += static_cast<double>(bytes) * (window > 0 ? window : kContext) / kPageTokens;
    const StateLayout layout = LayOutState(blocks, kContext);
    EXPECT_LE(PagesForContext(layout.groups, kContext) * layout.page_bytes, 1.15 * least)
        << layers << " layers";
    // And so do short sequences, to which windows make no difference.
    EXPECT_LE(PagesForContext(layout.groups, 1) * layout.page_bytes, 1.08 * layers * 4096)
        << layers << " layers";
  }
}

TEST(StateLayout, WindowsThatCoverTheContextMakeOneGroup) {
  const StateLayout layout = LayOutState(GemmaLayers(26), 1024);
  EXPECT_THAT(layout.groups, testing::ElementsAre(StateSpec{}));
  EXPECT_EQ(layout.page_bytes, 26 * 4096);
}

// Its full layers' pages are half the size of the others'.
TEST(StateLayout, TheLargestGemma4WastesNothing) {
  std::vector<LayerState> layers = GemmaLayers(60);
  for (LayerState& layer : layers) layer.page_bytes = layer.window > 0 ? 8192 : 4096;
  const StateLayout layout = LayOutState(layers, 32768);
  EXPECT_EQ(PagesForContext(layout.groups, 1) * layout.page_bytes, 50 * 8192 + 10 * 4096);
}

// Qwen3.5-0.8B's sizes, and then those of a model with no attention.
TEST(StateLayout, ARecurrentStateFillsItsPages) {
  constexpr int64_t kFloats = int64_t{69} * kStateFrame;
  std::vector<LayerState> layers(24, {.recurrent_floats = kFloats});
  for (int layer = 3; layer < 24; layer += 4) layers[layer] = {.page_bytes = 32768};
  StateLayout layout = LayOutState(layers, 32768);
  EXPECT_EQ(layout.page_bytes, 6 * 32768);
  EXPECT_THAT(layout.groups, testing::ElementsAre(StateSpec{}, StateSpec{.recurrent_pages = 104}));
  EXPECT_EQ(layout.places[4].offset, 3 * kFloats);
  EXPECT_FALSE(layout.in_lanes);

  layout = LayOutState(std::span(layers).first(3), 32768);
  EXPECT_THAT(layout.groups, testing::ElementsAre(StateSpec{.recurrent_pages = 1}));
  EXPECT_EQ(layout.page_bytes, 3 * kFloats * 4);
}

TEST(StateLayout, LayersOfAGroupDoNotOverlapAndLanesLineUp) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    std::vector<LayerState> layers(1 + RandomBits(seed, 0) % 40);
    for (size_t i = 0; i < layers.size(); ++i) {
      const uint64_t bits = RandomBits(seed, i + 1);
      layers[i] = {static_cast<int>(bits % 3 * 100), int64_t{256} << (bits / 3 % (1 + seed % 3))};
    }
    const StateLayout layout = LayOutState(layers, 4096);
    ASSERT_EQ(layout.places.size(), layers.size());
    for (size_t i = 0; i < layers.size(); ++i) {
      const StateLayout::Place& place = layout.places[i];
      EXPECT_EQ(layout.groups.at(place.group).window, layers[i].window);
      EXPECT_EQ(place.bytes, layers[i].page_bytes);
      EXPECT_LE(place.offset + place.bytes, layout.page_bytes);
      for (const StateLayout::Place& other : std::span(layout.places).first(i)) {
        if (other.offset >= place.offset + place.bytes ||
            place.offset >= other.offset + other.bytes)
          continue;
        EXPECT_NE(other.group, place.group) << "seed " << seed;
        EXPECT_TRUE(!layout.in_lanes ||
                    (other.offset == place.offset && other.bytes == place.bytes))
            << "seed " << seed;
      }
    }
  }
}

}  // namespace
}  // namespace bitsift::model
