// The loop of the kernels that use cp.async and mma.sync: while one stage is multiplied, all the
// others fill. Each team has a ring of its own, and its copies run ahead from one segment into the
// next, so memory stays busy during an epilogue.
#pragma once

#include "kernels/cuda/linear/mma_epilogue.cuh"
#include "kernels/cuda/linear/operand_feed.cuh"
#include "kernels/cuda/linear/weight_reader.cuh"

namespace bitsift::gpu {

// Adds the products of a tile in 8 bits, whose two operands are the first of `weights`.
__device__ inline void AddByteTile(const uint4 (&weights)[kLaneOctets], uint4 operands,
                                   int (&sums)[4]) {
  MmaBytes(weights[0], operands.x, operands.y, sums);
  MmaBytes(weights[1], operands.z, operands.w, sums);
}

// Ada's tensor cores accumulate FP8 products in 13 bits, so each tile's sum is promoted to float.
__device__ inline void AddByteTile(const uint4 (&weights)[kLaneOctets], uint4 operands,
                                   float (&sums)[4]) {
  float of_tile[4] = {};
  MmaBytes(weights[0], operands.x, operands.y, of_tile);
  MmaBytes(weights[1], operands.z, operands.w, of_tile);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += of_tile[i];
}

// Shared memory has the readers' scratch, and then the stages. A stage has a TwoTiles for each
// warp, and then the operands, unless they are resident.
template <typename Decoder, typename Tile>
class MmaPipeline {
  static constexpr bool kFewTokens = Tile::kTokens <= 16;
  using Reader = WeightReader<Decoder, kFewTokens>;
  static constexpr int kWarpBytes = TwoTiles<Decoder>::kBytes;

 public:
  static constexpr float kSumFactor = Reader::kSumFactor;
  static constexpr int kStagesStart = kBlockWarps * Reader::kScratchBytes;
  static constexpr int kWeightBytes = kBlockWarps * kWarpBytes;

  __device__ MmaPipeline(const Gemm& gemm, const MmaLaunch& launch,
                         const TeamSchedule<Tile>& schedule, Place<Tile> place = {})
      : gemm_(gemm),
        launch_(launch),
        schedule_(schedule),
        loader_(gemm, FirstTiles(place)),
        operands_(gemm, launch, SharedAddress(DynamicShared()) + kStagesStart + kWeightBytes),
        spent_(launch.ring_bytes - launch.stage_bytes) {}

  // StartWeights and then StartOperands fill all the stages but one. Only the operands need earlier
  // kernels to end.
  __device__ void StartWeights() {
    Fill<kWeights>(ahead_, [&](uint32_t stage, int tile) { loader_.Load(stage, tile); });
  }

  __device__ void StartOperands() {
    if (!operands_.are_resident()) {
      Cursor cursor;
      Fill<kOperands>(cursor, [&](uint32_t stage, int tile) { operands_.Load(stage, tile); });
    } else if (gemm_.preparer != Preparer::kEveryBlock) {
      operands_.CopyAll();
    }
  }

  // For each segment of the schedule in turn.
  __device__ void Multiply(const Segment& segment, Sums<Tile, SumOf<Decoder>>& sums) {
    if (segment.tiles <= 0) return;
    const Place<Tile> place;
    Reader reader(gemm_, FirstTiles(place), DynamicShared() + place.warp * Reader::kScratchBytes);
    reader.Seek(gemm_, segment.row_block * Tile::kPairs + place.pair, Reader::OwnTile());
    operands_.Begin(segment);
#pragma unroll 1
    for (int left = segment.tiles; left > 0;) {
      const bool loads = Advance<kWeights | kOperands>(ahead_);
      int after = loads ? max(left - (ahead_.end - ahead_.tile), 0) : 0;
      if constexpr (kFewTokens) {
        // The steps pause where the next kernel is released.
        if (!loads || until_release_ <= 0) {
          ReleaseNextKernel();
        } else {
          after = max(after, left - until_release_);
          until_release_ -= left - after;
        }
      }
      if constexpr (Reader::kScalesSums) {
        if (launch_.scale_units == kTileUnits) {
          RunSteps<kTileUnits>(reader, left, after, loads, sums);
          continue;
        }
      }
      RunSteps<1>(reader, left, after, loads, sums);
    }
  }

 private:
  enum { kWeights = 1, kOperands = 2 };

  // The next tile to copy, and the end of its segment.
  struct Cursor {
    int segment = -1;
    int tile = 0;
    int end = 0;
  };

  // Moves on to the next segment with tiles, if this one has no more. Returns false at the end.
  template <int Streams>
  __device__ bool Advance(Cursor& cursor) {
#pragma unroll 1
    while (cursor.tile >= cursor.end && cursor.segment + 1 < schedule_.count()) {
      const Place<Tile> place;
      const Segment segment = schedule_[++cursor.segment];
      if (segment.tiles <= 0) continue;
      const Pass pass = PassAt(gemm_, segment.pass, Tile::kTokens);
      cursor.tile = segment.first_tile;
      cursor.end = segment.first_tile + segment.tiles;
      if (Streams & kWeights) loader_.Seek(segment.row_block * Tile::kPairs + place.pair, pass);
      if (Streams & kOperands) operands_.Seek(place, pass);
    }
    return cursor.tile < cursor.end;
  }

  // Each stage is a group of copies, even if there is nothing left for it.
  template <int Streams, typename Load>
  __device__ void Fill(Cursor& cursor, Load load) {
    uint32_t stage = 0;
#pragma unroll 1
    while (stage < spent_ && Advance<Streams>(cursor)) {
      const uint32_t end = min(stage + (cursor.end - cursor.tile) * launch_.stage_bytes, spent_);
#pragma unroll 1
      do {
        load(stage, cursor.tile++);
        CommitCopies();
        stage += launch_.stage_bytes;
      } while (stage < end);
    }
#pragma unroll 1
    for (; stage < spent_; stage += launch_.stage_bytes) CommitCopies();
  }

  __device__ static uint32_t FirstTiles(Place<Tile> place) {
    return SharedAddress(DynamicShared()) + kStagesStart + place.warp * kWarpBytes;
  }

  // Afterwards the team's copies into the next stage are visible, and nobody reads the spent one.
  __device__ void WaitForStage() const {
    // min(stages - 2, 3) groups may be pending, and a wait names a constant. A longer ring holds
    // more before earlier kernels end, but more in flight after that would only queue.
    WaitForCopies<3>();
    if (has_short_ring_) {
      // Or else both comparisons would hold a predicate through the loop.
      const int stages = Opaque(launch_.stages);
      WaitForCopies<2>();
      if (stages < 4) WaitForCopies<1>();
      if (stages < 3) WaitForCopies<0>();
    }
    if constexpr (Tile::kPairs == 1) {
      __syncwarp();
    } else {
      SyncTeam<Tile::kPairs * kWarpSize, Tile::kTeams>(threadIdx.x / (Tile::kPairs * kWarpSize));
    }
  }

  // Until `end` of the segment's steps are left. Scales that are applied to sums are the same for
  // every `ScaleUnits` units.
  template <int ScaleUnits>
  __device__ void RunSteps(const Reader& reader, int& left, int end, bool loads,
                           Sums<Tile, SumOf<Decoder>>& sums) {
    const uint32_t stage_bytes = Opaque(launch_.stage_bytes);
    const uint32_t last_stage = Opaque(launch_.ring_bytes - stage_bytes);
#pragma unroll 1
    do {
      --left;
      WaitForStage();
      if (loads) {
        operands_.Load(spent_, ahead_.tile);
        loader_.Load(spent_, ahead_.tile++);
      }
      CommitCopies();
      Add<ScaleUnits>(reader, sums);
      operands_.Advance();
      spent_ = stage_;
      stage_ = stage_ == last_stage ? 0 : stage_ + stage_bytes;
    } while (left > end);
  }

  template <int ScaleUnits>
  __device__ void Add(const Reader& reader, Sums<Tile, SumOf<Decoder>>& sums) {
    constexpr GemmType kType = kGemmTypeOf<Decoder>;
    TileParams params[2] = {};
    reader.template ReadParams<ScaleUnits>(stage_, params);
    uint4 weights[2][kLaneOctets];
    const auto decode = [&](int side) {
      uint4(&octets)[kLaneOctets] = weights[side];
      reader.Decode(stage_, side, params[side], octets);
      if constexpr (kInBytes<Decoder>) {
        octets[0] = ByteOperand<kType>(octets[0], octets[1]);
        octets[1] = ByteOperand<kType>(octets[2], octets[3]);
      }
    };
    const auto multiply = [&](int side, int group) {
      const LaneOperands operands = operands_.Take(stage_, group);
      if constexpr (kInBytes<Decoder>) {
        AddByteTile(weights[side], operands.units[0], sums[side][group]);
      } else {
        AddTile<ScaleUnits>(weights[side], params[side], operands.units, sums[side][group]);
      }
    };
    // Whichever take fewer registers are held: all the operands, or both sides' weights.
#pragma unroll
    for (int i = 0; i < 2 * Tile::kTokenGroups; ++i) {
      const int side = kFewTokens ? i / Tile::kTokenGroups : i % 2;
      const int group = kFewTokens ? i % Tile::kTokenGroups : i / 2;
      if (group == 0) decode(side);
      multiply(side, group);
    }
  }

  template <int ScaleUnits>
  __device__ static void AddTile(const uint4 (&weights)[kLaneOctets], const TileParams& params,
                                 const uint4 (&operands)[kTileUnits], float (&sums)[4]) {
#pragma unroll
    for (int first = 0; first < kTileUnits; first += ScaleUnits) {
      float unscaled[4] = {};
#pragma unroll
      for (int unit = first; unit < first + ScaleUnits; ++unit) {
        MmaOctets<typename Decoder::Operand>(weights[2 * unit], weights[2 * unit + 1],
                                             operands[unit], Reader::kScalesSums ? unscaled : sums);
      }
      if constexpr (Reader::kScalesSums) {
        const float2 scale = params[first].wide_scales;
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += unscaled[i] * (i < 2 ? scale.x : scale.y);
      }
    }
  }

  const Gemm& gemm_;
  const MmaLaunch& launch_;
  const TeamSchedule<Tile>& schedule_;
  WeightLoader<Decoder, true> loader_;
  OperandFeed<Tile, kGemmTypeOf<Decoder>> operands_;
  const bool has_short_ring_ = launch_.stages < 5;
  int until_release_ = launch_.release_steps;
  Cursor ahead_;
  // Stages are named by their offsets.
  uint32_t stage_ = 0;
  uint32_t spent_;
};

// For a kernel whose parameters are a Gemm, an MmaLaunch, and then `more`.
template <typename Decoder, typename Tile, typename... Parameters, typename... More>
void LaunchMma(const Queue& queue, void (*kernel)(Parameters...), Gemm gemm,
               const SplitKWorkspace& workspace, const More&... more) {
  using Pipeline = MmaPipeline<Decoder, Tile>;
  const MmaLaunch launch = PrepareMmaLaunch(
      queue, {Tile::kTokens, Pipeline::kStagesStart, Pipeline::kWeightBytes}, workspace, gemm);
  Launch(queue, {launch.blocks, dim3(kBlockThreads), launch.shared_bytes}, kernel, gemm, launch,
         more...);
}

}  // namespace bitsift::gpu
