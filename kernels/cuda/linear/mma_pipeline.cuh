// The loop of the kernels that use cp.async and mma.sync: while one stage is multiplied, all the
// others fill. Each team has a ring of its own, and its copies run ahead from one segment into the
// next, so memory stays busy during an epilogue.
#pragma once

#include "kernels/cuda/linear/mma_epilogue.cuh"
#include "kernels/cuda/linear/operands.cuh"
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

// Shared memory has the readers' scratch, and then the stages. A stage has two TileRecords for each
// warp, and then a tile of operands for each team, unless all the operands are resident.
template <typename Decoder, typename Tile>
class MmaPipeline {
  static constexpr bool kFewTokens = Tile::kTokens <= 16;
  using Reader = WeightReader<Decoder, kFewTokens>;
  static constexpr int kWarpBytes = 2 * TileRecord<Decoder>::kBytes;

 public:
  static constexpr float kSumFactor = Reader::kSumFactor;
  static constexpr int kStagesStart = kBlockWarps * Reader::kScratchBytes;
  static constexpr int kWeightBytes = kBlockWarps * kWarpBytes;

  __device__ MmaPipeline(const Gemm& gemm, const MmaLaunch& launch,
                         const TeamSchedule<Tile>& schedule, Place<Tile> place = {})
      : gemm_(gemm),
        launch_(launch),
        schedule_(schedule),
        loader_(gemm, FirstRecord(place)),
        copies_(Opaque(OperandSlot(place, CopiedToken(place), place.lane % kTokenQuads))),
        spent_((launch.stages - 1) * launch.stage_bytes) {}

  // StartWeights and then StartOperands fill all the stages but one. Only the operands need earlier
  // kernels to end.
  __device__ void StartWeights() {
#pragma unroll 1
    for (uint32_t stage = 0; stage < spent_; stage += launch_.stage_bytes) {
      if (Advance<kWeights>(ahead_)) loader_.Load(stage, ahead_.tile++);
      CommitCopies();
    }
  }

  __device__ void StartOperands() {
    if (resident()) return;
    Cursor cursor;
#pragma unroll 1
    for (uint32_t stage = 0; stage < spent_; stage += launch_.stage_bytes) {
      if (Advance<kOperands>(cursor)) LoadOperands(stage, cursor.tile++);
      CommitCopies();
    }
  }

  // For each segment of the schedule in turn.
  __device__ void Multiply(const Segment& segment, Sums<Tile, SumOf<Decoder>>& sums) {
    if (segment.tiles <= 0) return;
    const Place<Tile> place;
    Reader reader(gemm_, FirstRecord(place), DynamicShared() + place.warp * Reader::kScratchBytes);
    reader.Seek(gemm_, segment.row_block * Tile::kPairs + place.pair, Reader::OwnRecord());
    SeekUnits(place, segment);
#pragma unroll 1
    for (int left = segment.tiles; left > 0;) {
      const bool loads = Advance<kWeights | kOperands>(ahead_);
      const int steps = loads ? min(left, ahead_.end - ahead_.tile) : left;
      left -= steps;
      if constexpr (Reader::kScalesSums) {
        if (gemm_.format.group_size % kTileColumns == 0) {
          RunSteps<kTileUnits>(reader, steps, loads, sums);
          continue;
        }
      }
      RunSteps<1>(reader, steps, loads, sums);
    }
  }

 private:
  static constexpr int kTokenBytes = TileOperandBytes(kGemmTypeOf<Decoder>);
  static constexpr int kTokenQuads = kTokenBytes / kQuadBytes;
  static constexpr int kCopyTokens = kWarpSize / kTokenQuads;
  enum { kWeights = 1, kOperands = 2 };

  // The next tile to copy, and the end of its segment.
  struct Cursor {
    int segment = -1;
    int tile = 0;
    int end = 0;
  };

  __device__ bool resident() const {
    return Tile::kTokens == kMmaTokens && gemm_.preparer == Preparer::kEveryBlock;
  }

  // Moves on to the next segment with tiles, if this one has no more. Returns false at the end.
  template <int Streams>
  __device__ bool Advance(Cursor& cursor) {
#pragma unroll 1
    while (cursor.tile >= cursor.end) {
      if (cursor.segment + 1 >= schedule_.count()) return false;
      const Place<Tile> place;
      const Segment segment = schedule_[++cursor.segment];
      const Pass pass = PassAt(gemm_, segment.pass, Tile::kTokens);
      cursor.tile = segment.first_tile;
      cursor.end = segment.first_tile + segment.tiles;
      if (Streams & kWeights) loader_.Seek(segment.row_block * Tile::kPairs + place.pair, pass);
      if (Streams & kOperands) {
        tokens_left_ = resident() ? 0 : pass.tokens - CopiedToken(place);
        operands_ =
            Opaque(reinterpret_cast<const uint4*>(gemm_.operands.values) +
                   int64_t{pass.first_token + CopiedToken(place)} * gemm_.tiles() * kTokenQuads +
                   place.lane % kTokenQuads);
      }
    }
    return true;
  }

  __device__ static uint32_t FirstRecord(Place<Tile> place) {
    return SharedAddress(DynamicShared()) + kStagesStart + place.warp * kWarpBytes;
  }

  // The first token that a thread copies, in its pass.
  __device__ static int CopiedToken(Place<Tile> place) {
    return place.pair * kCopyTokens + place.lane / kTokenQuads;
  }

  // In 16 bits, odd tokens have their two units swapped, so that a load of two tokens' units uses
  // all banks.
  __device__ uint32_t OperandSlot(Place<Tile> place, int token, int quad) const {
    return SharedAddress(DynamicShared()) + kStagesStart + kWeightBytes +
           (place.team * launch_.held_tokens + token) * kTokenBytes +
           (kInBytes<Decoder> ? quad : quad ^ token % 2 * 4) * kQuadBytes;
  }

  // Where a lane finds its operands of each unit. In 8 bits, the first place has both units.
  __device__ void SeekUnits(Place<Tile> place, const Segment& segment) {
    // Resident operands have a row for each pass, or one for all.
    const int row = gemm_.resident_rows > 1 ? PassAt(gemm_, segment.pass, 0).first_token : 0;
#pragma unroll
    for (int unit = 0; unit < kTileUnits; ++unit) {
      const int quad = unit * 4 % kTokenQuads + place.lane % 4;
      units_[unit] = Opaque<uint32_t>(
          resident()
              ? SharedAddress(DynamicShared()) + launch_.resident_start +
                    (row * gemm_.tiles() + segment.first_tile) * kTokenBytes + quad * kQuadBytes
              : OperandSlot(place, min(place.lane / 4, launch_.held_tokens - 1), quad));
    }
    operand_offset_ = resident() ? 0 : stage_;
  }

  // Tokens past the last keep whatever the stage held, which reaches only sums that nobody reads.
  __device__ void LoadOperands(uint32_t stage, uint32_t tile) const {
    const uint4* from = operands_ + uint64_t{tile} * kTokenQuads;
#pragma unroll
    for (int i = 0; i < Tile::kTokens; i += Tile::kPairs * kCopyTokens) {
      CopyAsyncIf(i < tokens_left_, copies_ + stage + i * kTokenBytes, from);
      from += operand_stride_;
    }
  }

  // Afterwards the team's copies into the next stage are visible, and nobody reads the spent one.
  __device__ void WaitForStage() const {
    // The longest ring holds more before earlier kernels end, but has no more in flight after.
    static_assert(kRingStages == std::array{9, 5, 3, 2});
    WaitForCopies<3>();
    if (launch_.stages < 5) {
      WaitForCopies<1>();
      if (launch_.stages < 3) WaitForCopies<0>();
    }
    if constexpr (Tile::kPairs == 1) {
      __syncwarp();
    } else {
      SyncNamed<Tile::kPairs * kWarpSize>(1 + threadIdx.x / (Tile::kPairs * kWarpSize));
    }
  }

  // Scales that are applied to sums are the same for every `ScaleUnits` units.
  template <int ScaleUnits>
  __device__ void RunSteps(const Reader& reader, int steps, bool loads,
                           Sums<Tile, SumOf<Decoder>>& sums) {
    const uint32_t ring_bytes = launch_.stages * launch_.stage_bytes;
    const int end = ahead_.tile + steps;
    const bool is_resident = Opaque<int>(resident()) != 0;
#pragma unroll 1
    do {
      WaitForStage();
      if (loads) {
        LoadOperands(spent_, ahead_.tile);
        loader_.Load(spent_, ahead_.tile);
      }
      CommitCopies();
      Add<ScaleUnits>(reader, sums);
      spent_ = stage_;
      stage_ = stage_ + launch_.stage_bytes == ring_bytes ? 0 : stage_ + launch_.stage_bytes;
      operand_offset_ = is_resident ? operand_offset_ + kTokenBytes : stage_;
    } while (++ahead_.tile < end);
  }

  template <int ScaleUnits>
  __device__ void Add(const Reader& reader, Sums<Tile, SumOf<Decoder>>& sums) const {
    constexpr GemmType kType = kGemmTypeOf<Decoder>;
    TileParams params[2] = {};
    reader.template ReadParams<ScaleUnits>(stage_, params);
    uint4 weights[2][kLaneOctets];
#pragma unroll
    for (int group = 0; group < Tile::kTokenGroups; ++group) {
      const auto unit = [&](int i) {
        return AtSharedAddress<uint4>(units_[i] +
                                      operand_offset_)[group * kMmaTokens * kTokenQuads];
      };
      const uint4 first = unit(0);
      const uint4 second = kInBytes<Decoder> ? first : unit(1);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        uint4(&octets)[kLaneOctets] = weights[side];
        if (group == 0) reader.Decode(stage_, side, params[side], octets);
        if constexpr (kInBytes<Decoder>) {
          if (group == 0) {
            octets[0] = ByteOperand<kType>(octets[0], octets[1]);
            octets[1] = ByteOperand<kType>(octets[2], octets[3]);
          }
          AddByteTile(octets, first, sums[side][group]);
        } else {
          AddTile<ScaleUnits>(octets, params[side], {first, second}, sums[side][group]);
        }
      }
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
  WeightLoader<Decoder> loader_;
  const uint32_t copies_;

  Cursor ahead_;
  const uint4* operands_ = nullptr;
  int tokens_left_ = 0;
  const int operand_stride_ = Tile::kPairs * kCopyTokens * kTokenQuads * gemm_.tiles();

  // Stages are named by their offsets.
  uint32_t stage_ = 0;
  uint32_t spent_;
  uint32_t units_[kTileUnits];
  uint32_t operand_offset_;
};

// For a kernel whose parameters are a Gemm, an MmaLaunch, and then `more`.
template <typename Decoder, typename Tile, typename... Parameters, typename... More>
void LaunchMma(const Queue& queue, void (*kernel)(Parameters...), Gemm gemm,
               const SplitKWorkspace& workspace, const More&... more) {
  using Pipeline = MmaPipeline<Decoder, Tile>;
  const MmaLaunch launch = PrepareMmaLaunch(
      queue, {Tile::kTokens, Tile::kPairs, Pipeline::kStagesStart, Pipeline::kWeightBytes},
      workspace, gemm);
  Launch(queue, {launch.blocks, dim3(kBlockThreads), launch.shared_bytes, true, launch.cluster},
         kernel, gemm, launch, more...);
}

}  // namespace bitsift::gpu
