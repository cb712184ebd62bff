#include "kernels/cuda/attention/latent_attention.h"

#include <algorithm>

#include "kernels/cuda/linear/linear.h"

namespace bitsift::gpu {
namespace {

constexpr ScratchArray<float> kExpanded{{"latent attention's queries and values"}};
constexpr ScratchArray<float> kAbsorbed{{"latent attention's sums"}};
constexpr ScratchArray<Pass> kExpansionPasses{{"latent attention's passes"}};

// A long prompt goes through a few heads at a time, since a pair takes about 4 KiB, and 16 more for
// the parts of a deterministic context.
int MostHeadPairs(const Queue& queue) { return queue.options.deterministic ? 1 << 13 : 1 << 15; }

ExpansionPasses PassesOfTokens(const Queue& queue, int first_token, int tokens, Pass* list) {
  if (tokens == 0) return {.list = list};
  const int pass_tokens = ChoosePassKernel(queue, tokens).block_tokens;
  return {first_token, tokens, pass_tokens, static_cast<int>(CeilDiv(tokens, pass_tokens)), list};
}

void AttendToLatents(const Device& device, const LatentHeads& work) {
  const Queue& queue = device.queue;
  const LatentAttentionOp& op = work.op;
  const bool f16 = op.shape.kv_type == KvType::kF16;
  const AttentionQueries queries{.batch = op.batch,
                                 .group = work.heads,
                                 .output = {.values = work.absorbed,
                                            .size = op.shape.latent_size,
                                            .token_stride = 1,
                                            .head_stride = op.batch.tokens}};
  for (const RunLengths runs : RunClasses(queue, op.batch)) {
    const WorkList list = ListWork(queue, device.scratch, queries, runs,
                                   f16 ? F16LatentRule(queue, work, runs) : F32Rule(queue));
    (f16 ? LaunchF16LatentAttention : LaunchF32LatentAttention)(queue, work, list);
    LaunchMergeSplitKv(queue, list);
  }
}

void AttendFromHeads(const Device& device, const LatentHeads& work) {
  const Queue& queue = device.queue;
  const LatentAttentionOp& op = work.op;
  const bool has_planes = op.key_expansion->format().codec == Codec::kInt4Plus4 ||
                          op.value_expansion->format().codec == Codec::kInt4Plus4;
  const ExpansionPasses coarse = PassesOfTokens(queue, 0, has_planes ? op.coarse_tokens : 0,
                                                device.scratch[kExpansionPasses].data());
  const ExpansionPasses full =
      PassesOfTokens(queue, coarse.tokens, op.batch.tokens - coarse.tokens,
                     coarse.list + int64_t{2} * work.heads * coarse.head_passes);
  const auto expand = [&](int64_t side, const Weights* stack, const float* input, float* output) {
    const LinearOp linear{.tokens = static_cast<int>(work.pairs()),
                          .input = input,
                          .weights = {stack},
                          .output = output};
    for (const auto& [precision, passes] :
         {std::pair{Precision::kCoarse, coarse}, {Precision::kFull, full}}) {
      const int count = work.heads * passes.head_passes;
      if (count > 0) {
        RunGroupedGemm(device, linear, precision,
                       {passes.list + side * count, count, passes.pass_tokens});
      }
    }
  };

  LaunchPrepareLatents(queue, work, coarse, full);
  expand(0, op.key_expansion, work.expanded, work.absorbed);
  AttendToLatents(device, work);
  // The pairs of a single token are in the output's order.
  if (op.batch.tokens == 1) {
    return expand(1, op.value_expansion, work.absorbed,
                  op.output + work.Place(0, 0) * op.shape.value_size);
  }
  expand(1, op.value_expansion, work.absorbed, work.expanded);
  LaunchScatterValues(queue, work);
}

}  // namespace

template <>
void Plan(const Device& device, const LatentAttentionOp& op, ScratchSizes& sizes) {
  const Queue& queue = device.queue;
  const LatentShape& shape = op.shape;
  const int64_t pairs = std::min<int64_t>(int64_t{op.batch.tokens} * shape.heads,
                                          std::max(op.batch.tokens, MostHeadPairs(queue)));
  PlanFusedGemm(queue, pairs, std::max(shape.key_size, shape.latent_size), sizes);
  PlanWorkList(queue, pairs, op.batch.longest_context, shape.latent_size, sizes);
  sizes.Need(kExpanded, pairs * std::max(shape.key_size, shape.value_size));
  sizes.Need(kAbsorbed, pairs * shape.latent_size);
  // Each precision of each head ends with one pass that is not full.
  sizes.Need(kExpansionPasses,
             2 * (pairs / ChoosePassKernel(queue, 1).block_tokens + int64_t{2} * shape.heads));
}

template <>
void Run(Device& device, const LatentAttentionOp& op) {
  device.Enqueue(op.batch.tokens, "starting latent attention", [&](const Queue& queue) {
    const int at_once = std::max(1, MostHeadPairs(queue) / op.batch.tokens);
    for (int head = 0; head < op.shape.heads; head += at_once) {
      AttendFromHeads(device, {op, head, std::min(at_once, op.shape.heads - head),
                               device.scratch[kExpanded].data(), device.scratch[kAbsorbed].data()});
    }
  });
}

}  // namespace bitsift::gpu
