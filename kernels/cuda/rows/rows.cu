#include <algorithm>

#include "kernels/cuda/rows/row_output.cuh"
#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

// Eight neighbouring weights of a row, in registers.
struct Octet {
  __device__ explicit Octet(const float (&weights)[kOctet]) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = weights[i];
  }

  // Removes the first. A loop that indexed the array would put it in local memory.
  __device__ float Pop() {
    const float first = values[0];
#pragma unroll
    for (int i = 1; i < kOctet; ++i) values[i - 1] = values[i];
    return first;
  }

  float values[kOctet];
};

// Whether an octet can be stored 16 bytes at a time.
__device__ bool IsWholeAndAligned(const DeviceInputMap& map, int column, int columns,
                                  const void* place) {
  return map.empty() && column + kOctet <= columns &&
         reinterpret_cast<uintptr_t>(place) % sizeof(uint4) == 0;
}

template <typename Element>
__device__ void StoreOctet(const Element (&values)[kOctet], void* to) {
#pragma unroll
  for (int i = 0; i < sizeof(values) / sizeof(uint4); ++i) {
    uint4 quad;
    memcpy(&quad, values + i * sizeof(uint4) / sizeof(Element), sizeof(quad));
    static_cast<uint4*>(to)[i] = quad;
  }
}

// For any other octet: calls store(input, weight) for each column that the row has. The loop is not
// unrolled, since every decoder has copies of it to compile.
template <typename Store>
__device__ void ForEachInput(const DeviceInputMap& map, int column, int columns, Octet octet,
                             Store store) {
  const int end = min(column + kOctet, columns);
#pragma unroll 1
  for (; column < end; ++column)
    store(map.InputOf(column), __fmul_rn(octet.Pop(), map.ScaleOf(column)));
}

// The grid is [rows][tiles].
template <typename Decoder>
__global__ void GatherRows(GatherRowsOp op, PackedMatrix table, int columns, int first) {
  AwaitEarlierKernels();
  const int tile = (blockIdx.y * kThreads + threadIdx.x) / kRowLanes;
  if (tile >= table.tiles) return;
  const int64_t index = first + blockIdx.x;
  float* output = op.output + index * columns;
  VisitRowOctets<Decoder>(
      table, op.indexes[index], tile, threadIdx.x % kRowLanes,
      [&](int column, const float (&weights)[kOctet]) {
        if (!IsWholeAndAligned(table.input_map, column, columns, output + column)) {
          return ForEachInput(table.input_map, column, columns, Octet(weights),
                              [&](int input, float weight) {
                                const float value = __fmul_rn(op.scale, weight);
                                output[input] = op.accumulate ? output[input] + value : value;
                              });
        }
        float values[kOctet];
#pragma unroll
        for (int i = 0; i < kOctet; ++i) values[i] = __fmul_rn(op.scale, weights[i]);
        if (op.accumulate) {
#pragma unroll
          for (int i = 0; i < kOctet; ++i) values[i] += output[column + i];
        }
        StoreOctet(values, output + column);
      });
}

__device__ uint16_t Narrow(float value, Codec type) {
  return type == Codec::kF16 ? __half_as_ushort(__float2half_rn(value))
                             : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

// Stores an octet in a row of values of this type.
__device__ void StoreDequantized(std::byte* row, Codec type, const DeviceInputMap& map, int column,
                                 int columns, const float (&weights)[kOctet]) {
  std::byte* place = row + column * (type == Codec::kF32 ? sizeof(float) : sizeof(uint16_t));
  if (!IsWholeAndAligned(map, column, columns, place)) {
    return ForEachInput(map, column, columns, Octet(weights), [&](int input, float weight) {
      if (type == Codec::kF32) {
        reinterpret_cast<float*>(row)[input] = weight;
      } else {
        reinterpret_cast<uint16_t*>(row)[input] = Narrow(weight, type);
      }
    });
  }
  if (type == Codec::kF32) return StoreOctet(weights, place);
  uint16_t narrow[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) narrow[i] = Narrow(weights[i], type);
  StoreOctet(narrow, place);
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
#pragma unroll 1
    for (int half_tile = threadIdx.x / kWarpSize; half_tile < 2 * stack.tiles;
         half_tile += kWarps) {
      const int row = strip * kStripRows + half_tile % 2 * kHalfStrip + lane / kRowLanes;
      if (row >= stack.rows) continue;
      const int value_bytes = op.type == Codec::kF32 ? sizeof(float) : sizeof(uint16_t);
      std::byte* output =
          static_cast<std::byte*>(op.output) + (place * stack.rows + row) * columns * value_bytes;
      VisitRowOctets<Decoder>(slice, row, half_tile / 2, lane % kRowLanes,
                              [&](int column, const float (&weights)[kOctet]) {
                                StoreDequantized(output, op.type, slice.input_map, column, columns,
                                                 weights);
                              });
    }
  }
}

constexpr int kMaxThreads = 1024;
constexpr int kElementThreads = 256;

// A block takes a token. The second pass finds it in the L1 cache.
__global__ __launch_bounds__(kMaxThreads) void AddNormed(const __grid_constant__ AddNormedOp op) {
  const float* input = op.input + blockIdx.x * op.width;
  float* output = op.output + blockIdx.x * op.width;
  AwaitEarlierKernels();
  float squares = 0;
  for (int i = threadIdx.x; i < op.width; i += blockDim.x) squares += input[i] * input[i];
  const float gain = rsqrtf(BlockReduce(squares, Sum()) / op.width + op.norm.epsilon);
  for (int i = threadIdx.x; i < op.width; i += blockDim.x)
    output[i] = (op.accumulate ? output[i] : 0) + input[i] * gain * op.norm.weight[i];
}

__global__ void SoftCap(SoftCapOp op) {
  AwaitEarlierKernels();
  const int64_t i = int64_t{blockIdx.x} * kElementThreads + threadIdx.x;
  if (i >= op.count) return;
  const float x = op.values[i];
  if (!isinf(x)) op.values[i] = op.cap * tanhf(x / op.cap);
}

// A thread has a column to itself, and no row is read after an earlier one has replaced it. Loading
// a few rows before storing any makes their waits overlap.
__global__ void KeepRows(KeepRowsOp op) {
  constexpr int kRowsAtOnce = 8;
  AwaitEarlierKernels();
  const int64_t column = int64_t{blockIdx.x} * kElementThreads + threadIdx.x;
  if (column >= op.width) return;
  for (int first = 0; first < op.count; first += kRowsAtOnce) {
    float values[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i)
      values[i] = op.values[op.indexes[min(first + i, op.count - 1)] * op.width + column];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (first + i < op.count) op.values[(first + i) * op.width + column] = values[i];
    }
  }
}

__global__ void CopyRows(CopyRowsOp op) {
  AwaitEarlierKernels();
  const int64_t column = int64_t{blockIdx.y} * kElementThreads + threadIdx.x;
  float* const to = op.Target(blockIdx.x);
  if (column < op.width && to != nullptr) to[column] = op.Source(blockIdx.x)[column];
}

}  // namespace

template <>
void Plan(const Device& /*device*/, const GatherRowsOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const GatherRowsOp& op) {
  device.Enqueue(op.count, "gathering rows", [&](const Queue& queue) {
    const PackedMatrix& table = PackedWeights::Of(op.table);
    ForEachPrecision(op.table->format().codec, op.count, op.coarse_count,
                     [&]<typename Decoder>(Decoder, int first, int count) {
                       const dim3 grid(count, CeilDiv(table.tiles * kRowLanes, kThreads));
                       Launch(queue, {grid, kThreads}, GatherRows<Decoder>, op, table,
                              op.table->columns(), first);
                     });
  });
}

template <>
void Plan(const Device& /*device*/, const DequantizeOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const DequantizeOp& op) {
  device.Enqueue(op.count, "dequantizing", [&](const Queue& queue) {
    const PackedMatrix& stack = PackedWeights::Of(op.stack);
    WithDecoder(op.stack->format().codec, Precision::kFull, [&]<typename Decoder>(Decoder) {
      Dequantize<Decoder>
          <<<BlocksFor(queue, int64_t{op.count} * stack.strips), kThreads, 0, queue.stream>>>(
              op, stack, op.stack->columns());
    });
  });
}

template <>
void Plan(const Device& /*device*/, const AddNormedOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const AddNormedOp& op) {
  device.Enqueue(op.tokens, "adding to the residual", [&](const Queue& queue) {
    const int threads = std::min<int64_t>(RoundUp(CeilDiv(op.width, 4), kWarpSize), kMaxThreads);
    Launch(queue, {dim3(op.tokens), dim3(threads)}, AddNormed, op);
  });
}

template <>
void Plan(const Device& /*device*/, const SoftCapOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const SoftCapOp& op) {
  device.Enqueue(op.count, "capping", [&](const Queue& queue) {
    Launch(queue, {dim3(CeilDiv(op.count, kElementThreads)), kElementThreads}, SoftCap, op);
  });
}

template <>
void Plan(const Device& /*device*/, const KeepRowsOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const KeepRowsOp& op) {
  device.Enqueue(op.count, "keeping rows", [&](const Queue& queue) {
    Launch(queue, {dim3(CeilDiv(op.width, kElementThreads)), kElementThreads}, KeepRows, op);
  });
}

template <>
void Plan(const Device& /*device*/, const CopyRowsOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const CopyRowsOp& op) {
  device.Enqueue(op.count, "copying rows", [&](const Queue& queue) {
    Launch(queue, {dim3(op.count, CeilDiv(op.width, kElementThreads)), kElementThreads}, CopyRows,
           op);
  });
}

}  // namespace bitsift::gpu
