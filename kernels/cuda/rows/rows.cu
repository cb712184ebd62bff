#include "kernels/cuda/rows/rows.h"

#include <algorithm>

#include "kernels/cuda/rows/row_output.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

// Calls launch(decoder, first, count) for the coarse items and for the rest, if there are any.
template <typename Launch>
void ForEachPrecision(Codec codec, int count, int coarse_count, Launch launch) {
  const int coarse = codec == Codec::kInt4Plus4 ? coarse_count : 0;
  if (coarse > 0)
    WithDecoder(codec, Precision::kCoarse, [&](auto decoder) { launch(decoder, 0, coarse); });
  if (coarse < count)
    WithDecoder(codec, Precision::kFull,
                [&](auto decoder) { launch(decoder, coarse, count - coarse); });
}

// The grid is [rows][tiles].
template <typename Decoder>
__global__ void GatherRows(GatherRowsOp op, PackedMatrix table, int columns, int first) {
  const int tile = (blockIdx.y * kThreads + threadIdx.x) / kRowLanes;
  if (tile >= table.tiles) return;
  const int64_t index = first + blockIdx.x;
  float* output = op.output + index * columns;
  VisitRowOctets<Decoder>(
      table, op.indexes[index], tile, threadIdx.x % kRowLanes,
      [&](int column, const float (&weights)[kOctet]) {
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          if (column + i >= columns) break;
          const float value =
              __fmul_rn(op.scale, __fmul_rn(weights[i], table.input_map.ScaleOf(column + i)));
          float& place = output[table.input_map.InputOf(column + i)];
          place = op.accumulate ? place + value : value;
        }
      });
}

// Stores the first `count` values. A whole octet at an aligned address goes 16 bytes at a time.
template <typename Element>
__device__ void StoreOctet(const Element (&values)[kOctet], int count, Element* to) {
  if (count >= kOctet && reinterpret_cast<uintptr_t>(to) % sizeof(uint4) == 0) {
#pragma unroll
    for (int i = 0; i < sizeof(values) / sizeof(uint4); ++i) {
      uint4 quad;
      memcpy(&quad, values + i * sizeof(uint4) / sizeof(Element), sizeof(quad));
      reinterpret_cast<uint4*>(to)[i] = quad;
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (i < count) to[i] = values[i];
  }
}

__device__ uint16_t Narrow(float value, Codec type) {
  return type == Codec::kF16 ? __half_as_ushort(__float2half_rn(value))
                             : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

// Stores a column's weight as that of its input, in the row that starts at element `start`.
__device__ __noinline__ void StoreMapped(void* output, Codec type, int64_t start,
                                         DeviceInputMap map, int column, float weight) {
  const float value = __fmul_rn(weight, map.ScaleOf(column));
  if (type == Codec::kF32) {
    static_cast<float*>(output)[start + map.InputOf(column)] = value;
  } else {
    static_cast<uint16_t*>(output)[start + map.InputOf(column)] = Narrow(value, type);
  }
}

// Blocks take turns with the strips of all the chosen slices. A warp takes a tile at a time.
template <typename Decoder>
__global__ void Dequantize(DequantizeOp op, PackedMatrix stack, int columns) {
  const int lane = threadIdx.x % kWarpSize;
  for (int64_t item = blockIdx.x; item < int64_t{op.count} * stack.strips; item += gridDim.x) {
    const int64_t place = item / stack.strips;
    const int strip = item % stack.strips;
    const int32_t index = op.indexes[place];
    if (index < 0 || index >= stack.slices) {
      if (strip == 0 && threadIdx.x == 0) atomicAdd(op.rejected, 1);
      continue;
    }
    const PackedMatrix slice = stack.Moved(index * stack.slice_bytes);
    for (int half_tile = threadIdx.x / kWarpSize; half_tile < 2 * stack.tiles;
         half_tile += kWarps) {
      const int row = strip * kStripRows + half_tile % 2 * kHalfStrip + lane / kRowLanes;
      if (row >= stack.rows) continue;
      const int64_t start = (place * stack.rows + row) * columns;
      VisitRowOctets<Decoder>(
          slice, row, half_tile / 2, lane % kRowLanes,
          [&](int column, const float (&weights)[kOctet]) {
            if (!slice.input_map.empty()) {
#pragma unroll
              for (int i = 0; i < kOctet; ++i) {
                if (column + i < columns)
                  StoreMapped(op.output, op.type, start, slice.input_map, column + i, weights[i]);
              }
              return;
            }
            if (op.type == Codec::kF32)
              return StoreOctet(weights, columns - column,
                                static_cast<float*>(op.output) + start + column);
            uint16_t narrow[kOctet];
#pragma unroll
            for (int i = 0; i < kOctet; ++i) narrow[i] = Narrow(weights[i], op.type);
            StoreOctet(narrow, columns - column,
                       static_cast<uint16_t*>(op.output) + start + column);
          });
    }
  }
}

__global__ void FillWithMinusInfinity(float* values, int64_t count) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    values[i] = -INFINITY;
}

// A warp takes a row for a token. The grid is [rows][tokens].
template <typename Decoder>
__global__ void ChosenRows(const __grid_constant__ ChosenRowsOp op, PackedMatrix matrix,
                           Operands operands, int first) {
  const int64_t token = first + blockIdx.y;
  const int place = op.starts[token] + blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  if (place >= op.starts[token + 1]) return;
  const int row = op.rows[place];
  const float output = RowOutput<Decoder>(op.linear, matrix, operands, token, row);
  if (threadIdx.x % kWarpSize == 0) op.linear.output[token * matrix.rows + row] = output;
}

// Enough for a loop over the grid to fill the device.
int BlocksFor(const Queue& queue, int64_t items) {
  return std::min<int64_t>(items, 16 * queue.multiprocessors);
}

}  // namespace

void LaunchGatherRows(const Queue& queue, const GatherRowsOp& op) {
  const PackedMatrix& table = PackedWeights::Of(op.table);
  ForEachPrecision(op.table->format().codec, op.count, op.coarse_count,
                   [&]<typename Decoder>(Decoder, int first, int count) {
                     const dim3 grid(count, CeilDiv(table.tiles * kRowLanes, kThreads));
                     GatherRows<Decoder><<<grid, kThreads, 0, queue.stream>>>(
                         op, table, op.table->columns(), first);
                   });
}

void LaunchDequantize(const Queue& queue, const DequantizeOp& op) {
  const PackedMatrix& stack = PackedWeights::Of(op.stack);
  WithDecoder(op.stack->format().codec, Precision::kFull, [&]<typename Decoder>(Decoder) {
    Dequantize<Decoder>
        <<<BlocksFor(queue, int64_t{op.count} * stack.strips), kThreads, 0, queue.stream>>>(
            op, stack, op.stack->columns());
  });
}

void LaunchChosenRows(const Queue& queue, const ChosenRowsOp& op, const Operands& operands) {
  const LinearOp& linear = op.linear;
  const int64_t outputs = linear.tokens * linear.output_width();
  FillWithMinusInfinity<<<BlocksFor(queue, CeilDiv(outputs, 4 * kThreads)), kThreads, 0,
                          queue.stream>>>(linear.output, outputs);
  if (op.most_rows == 0) return;
  ForEachPrecision(
      linear.weights[0]->format().codec, linear.tokens, linear.coarse_tokens,
      [&]<typename Decoder>(Decoder, int first, int count) {
        ChosenRows<Decoder>
            <<<dim3(CeilDiv(op.most_rows, kWarps), count), kThreads, 0, queue.stream>>>(
                op, PackedWeights::Of(linear.weights[0]), operands, first);
      });
}

}  // namespace bitsift::gpu
