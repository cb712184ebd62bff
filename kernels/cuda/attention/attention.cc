#include "kernels/cuda/attention/attention.h"

#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {
namespace {

AttentionQueries QueriesOf(const AttentionOp& op) {
  const AttentionShape& shape = op.shape;
  return {.batch = op.batch,
          .kv_heads = shape.kv_heads,
          .group = shape.heads / shape.kv_heads,
          .window = op.window,
          .output = {.values = op.output,
                     .size = shape.head_size,
                     .token_stride = shape.heads,
                     .sinks = op.sinks}};
}

void LaunchAttention(const Queue& queue, const Scratch& scratch, const AttentionOp& op) {
  const AttentionQueries queries = QueriesOf(op);
  const bool f32 = op.shape.kv_type == KvType::kF32;
  if (!FusesKvWrite(queue, op)) LaunchKvWrite(queue, op);
  for (const RunLengths runs : RunClasses(queue, op.batch)) {
    if (runs.are_short() && !f32) {
      LaunchDecodeAttention(queue, op,
                            ListWork(queue, scratch, queries, runs, DecodeRule(queue, op)));
      continue;
    }
    const WorkList list = ListWork(queue, scratch, queries, runs,
                                   f32 ? F32Rule(queue) : PrefillRule(queue, op.shape));
    (f32 ? LaunchF32Attention : LaunchPrefillAttention)(queue, op, list);
    LaunchMergeSplitKv(queue, list);
  }
}

}  // namespace

// A block that writes a token's key and value must be the only one to read them.
bool FusesKvWrite(const Queue& queue, const AttentionOp& op) {
  return op.batch.longest_run == 1 && op.shape.heads / op.shape.kv_heads <= kWarpQueries &&
         !op.norms_span_heads && op.shape.kv_type != KvType::kF32 && !queue.options.deterministic;
}

template <>
void Plan(const Device& device, const AttentionOp& op, ScratchSizes& sizes) {
  PlanWorkList(device.queue, int64_t{op.batch.tokens} * op.shape.heads, op.batch.longest_context,
               op.shape.head_size, sizes);
}

template <>
void Run(Device& device, const AttentionOp& op) {
  device.Enqueue(op.batch.tokens, "starting attention",
                 [&](const Queue& queue) { LaunchAttention(queue, device.scratch, op); });
}

}  // namespace bitsift::gpu
