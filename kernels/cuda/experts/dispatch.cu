// Routes a batch's tokens and sorts them by expert, in one kernel. For a small batch, that is the
// router's own GEMM.

#include "kernels/cuda/experts/routing.cuh"
#include "kernels/cuda/experts/sorting.cuh"
#include "kernels/cuda/linear/small_batch_gemm.cuh"

namespace bitsift::gpu {
namespace {

static_assert(sorting::kThreads == kBlockThreads);

union DispatchShared {
  uint32_t keys[kBlockWarps][kMaxExperts];
  sorting::Shared sorting;
};

// `blocks` take turns with the tokens, and this is number `block`. The last to finish sorts them.
__device__ void RouteAndSort(const Dispatch& dispatch, int block, int blocks,
                             DispatchShared& shared) {
  const int warp = WarpIndex();
#pragma unroll 1
  for (int token = block * kBlockWarps + warp; token < dispatch.route.tokens;
       token += blocks * kBlockWarps)
    routing::Route(dispatch.route, token, shared.keys[warp]);
  if (dispatch.pairs.lists == 0) return;
  __syncthreads();
  if (blocks == 1 || ArrivesLast(dispatch.arrivals, blocks))
    sorting::SortPairs(dispatch, shared.sorting);
}

__global__ __launch_bounds__(kBlockThreads) void DispatchTokens(
    const __grid_constant__ Dispatch dispatch) {
  __shared__ DispatchShared shared;
  AwaitEarlierKernels();
  RouteAndSort(dispatch, blockIdx.x, gridDim.x, shared);
}

template <typename Decoder, typename Tile>
__global__ __launch_bounds__(kBlockThreads,
                             2) void RouterGemm(const __grid_constant__ Gemm gemm,
                                                const __grid_constant__ MmaLaunch launch,
                                                const __grid_constant__ Dispatch dispatch) {
  static_assert(sizeof(DispatchShared) <= MmaPipeline<Decoder, Tile>::kWeightBytes);
  MultiplySmallBatch<Decoder, Tile>(gemm, launch);
  if (ArrivesLast(dispatch.arrivals, gridDim.x * gridDim.y))
    RouteAndSort(dispatch, 0, 1, *reinterpret_cast<DispatchShared*>(DynamicShared()));
}

}  // namespace

void LaunchDispatch(const Queue& queue, const Dispatch& dispatch) {
  const int blocks = std::max<int>(CeilDiv(dispatch.route.tokens, kBlockWarps), 1);
  Launch(queue, {dim3(blocks), dim3(kBlockThreads)}, DispatchTokens, dispatch);
}

bool IsPlainRouter(const Gemm& router) {
  return router.choice.kernel == GemmKernel::kSmallBatch && !IsQuantized(router.format.codec);
}

void LaunchRouterGemm(const Queue& queue, const Gemm& router, const SplitKWorkspace& workspace,
                      const Dispatch& dispatch) {
  const auto launch = [&]<typename Decoder>(Decoder) {
    WithSmallTile(router.choice, [&]<typename Tile>(Tile) {
      LaunchMma<Decoder, Tile>(queue, RouterGemm<Decoder, Tile>, router, workspace, dispatch);
    });
  };
  if (MultipliesInBf16(router.format.codec)) return launch(PlainDecoder<__nv_bfloat16>());
  launch(PlainDecoder<__half>());
}

}  // namespace bitsift::gpu
