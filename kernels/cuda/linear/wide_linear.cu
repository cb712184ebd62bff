// The fused product for middle and large batches, on any GPU.

#include "kernels/cuda/linear/mma_pipeline.cuh"

namespace bitsift::gpu {
namespace {

template <typename Decoder, typename Tile>
__global__ __launch_bounds__(kBlockThreads,
                             1) void WideLinear(const __grid_constant__ Product product,
                                                int split_tiles, Teamwork teamwork) {
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<typename MmaPipeline<Decoder, Tile>::Shared*>(shared_memory);
  const Share<Tile> share(product, split_tiles);
  if (share.pass.tokens == 0) return;
  MmaPipeline<Decoder, Tile> pipeline(product, share, shared, false);
  pipeline.StartWeights();
  AwaitEarlierKernels();
  pipeline.StartOperands();
  Sums<Tile, SumOf<Decoder>> sums = {};
  pipeline.Run(sums);
  Finisher<Tile>(product, share.pass).Run(sums, shared.sums, product.operands.scales, teamwork);
}

template <typename Decoder, typename Tile>
void LaunchAs(const Queue& queue, const Product& product, const Teamwork& teamwork) {
  LaunchBlocks<Tile>(queue, WideLinear<Decoder, Tile>,
                     sizeof(typename MmaPipeline<Decoder, Tile>::Shared), product, teamwork);
}

}  // namespace

int64_t TeamworkFloats(const Queue& queue, int64_t tokens) {
  constexpr int64_t kMostBlockRows = 4 * kPairRows;
  // ChooseSplitSteps makes at most two blocks for each multiprocessor.
  return 2 * queue.multiprocessors * kMostBlockRows * (tokens <= 64 ? 64 : kMostBlockTokens);
}

void LaunchWideLinear(const Queue& queue, const Product& product, const Teamwork& teamwork) {
  LaunchPrepareOperands(queue, product);
  WithProductDecoder(product, [&]<typename Decoder>(Decoder) {
    if constexpr (!kInBytes<Decoder>) {
      if (product.choice.block_tokens == 32)
        return LaunchAs<Decoder, Tiling<32, 4>>(queue, product, teamwork);
    }
    LaunchAs<Decoder, Tiling<64, 4>>(queue, product, teamwork);
  });
}

}  // namespace bitsift::gpu
