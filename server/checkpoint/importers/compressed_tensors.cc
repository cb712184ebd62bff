// compressed-tensors, which llm-compressor writes. With b bits, N outputs and K inputs:
//
//   weight_packed        I32 [N][K * b / 32] integers plus 2^(b - 1), or U8 [N][K / 2] of E2M1
//   weight               I8 or E4M3 [N][K] or [experts][N][K], in place of weight_packed
//   weight_scale         one for each block of the strategy
//   weight_zero_point    I32 [N * b / 32][groups], packed along N, or I8 in the scales' shape
//   weight_global_scale  divides NVFP4
//   weight_g_idx         the group of each input
#include <algorithm>
#include <limits>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/importers/methods.h"
#include "server/checkpoint/importers/settings.h"
#include "server/checkpoint/importers/targets.h"

namespace bitsift::checkpoint {
namespace {

constexpr int64_t kAll = std::numeric_limits<int32_t>::max();

// The "weights" of one of "config_groups".
struct Scheme {
  bool IsFp4() const { return is_float && bits == 4; }
  bool IsNvfp4() const { return IsFp4() && block.columns == 16; }

  int bits;
  bool is_float;
  bool symmetric;
  ScaleBlock block;
  bool has_act_order;
};

// How integers are packed in 32-bit words. Before version 0.18 words were `padded`, so that no
// integer straddled two.
struct Packing {
  int64_t WordsFor(int64_t count) const {
    return padded ? CeilDiv(count, 32 / bits) : CeilDiv(count * bits, 32);
  }

  // What to add to each code so that it keeps its value in a codec that has more bits.
  int CodeOffset() const {
    return (1 << (InfoOf(IntegerCodec(bits)).bits - 1)) - (1 << (bits - 1));
  }

  void Unpack(std::span<const std::byte> words, std::span<uint8_t> codes) const {
    if (padded) {
      auto code = codes.begin();
      for (int64_t index = 0; code != codes.end(); ++index) {
        const auto word = ElementAt<uint32_t>(words, index);
        for (int bit = 0; bit + bits <= 32 && code != codes.end(); bit += bits) {
          *code++ = word >> bit & ((1 << bits) - 1);
        }
      }
    } else {
      UnpackCodes(words, bits, codes);
    }
    const int code_offset = CodeOffset();
    for (uint8_t& code : codes) code += code_offset;
  }

  int bits;
  bool padded;
};

absl::StatusOr<Packing> PackingOf(int bits, int64_t inputs, int64_t words) {
  const Packing dense{bits, false};
  const Packing padded{bits, true};
  const bool may_be_padded = 32 % bits != 0 && padded.WordsFor(inputs) == words;
  if (may_be_padded != (dense.WordsFor(inputs) == words)) return may_be_padded ? padded : dense;
  if (may_be_padded) return Invalid("rows of %d inputs are too short to show their layout", inputs);
  return Invalid("weight_packed has %d words for %d inputs of %d bits: expected %d", words, inputs,
                 bits, dense.WordsFor(inputs));
}

PackedLayout::RowFiller PackedCodes(const StoredTensor& codes, Packing packing) {
  const int64_t stride = 4 * codes.shape[1];
  if (!packing.padded && packing.CodeOffset() == 0) return CopiedCodes(codes.data, stride);
  return [=, data = codes.data](int64_t first, int64_t end, QuantMatrix& matrix) {
    std::vector<uint8_t> unpacked(matrix.columns());
    for (int64_t row = first; row < end; ++row) {
      packing.Unpack(data.subspan(row * stride, stride), unpacked);
      matrix.SetCodes(row, unpacked);
    }
  };
}

std::vector<uint8_t> ReadPackedZeroPoints(const StoredTensor& stored, Packing packing,
                                          int64_t rows) {
  const int64_t groups = stored.shape[1];
  std::vector<uint8_t> zeros(groups * rows);
  std::vector<uint32_t> words(stored.shape[0]);
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t i = 0; i < std::ssize(words); ++i) {
      words[i] = ElementAt<uint32_t>(stored.data, i * groups + group);
    }
    packing.Unpack(std::as_bytes(std::span(words)), std::span(zeros).subspan(group * rows, rows));
  }
  return zeros;
}

absl::Status TakeZeroPoints(const Scheme& scheme, std::optional<Packing> packing,
                            ModuleTensors& module, PackedLayout& layout) {
  constexpr const char* kPart = "weight_zero_point";
  const StoredTensor* found = module.Find(kPart);
  if (found == nullptr && scheme.symmetric) return absl::OkStatus();
  if (layout.slices > 0)
    return absl::UnimplementedError("zero points of stacked experts are not supported");
  const int64_t rows = layout.rows;
  const int64_t scale_rows = CeilDiv(rows, scheme.block.rows);
  const int64_t groups = CeilDiv(layout.columns, scheme.block.columns);
  if (found != nullptr && found->dtype == "I32" && packing && scale_rows == rows) {
    ASSIGN_OR_RETURN(const StoredTensor zeros,
                     module.Take(kPart, {"I32"}, {packing->WordsFor(rows), groups}));
    layout.zero_points = std::bind_front(ReadPackedZeroPoints, zeros, *packing, rows);
    return absl::OkStatus();
  }
  const ModuleTensors::Types types = {scheme.is_float ? "F8_E4M3" : "I8"};
  ASSIGN_OR_RETURN(const StoredTensor zeros, groups == 1
                                                 ? module.TakeVector(kPart, types, scale_rows)
                                                 : module.Take(kPart, types, {scale_rows, groups}));
  // Old versions stored zero points, all 0, for symmetric schemes too.
  if (scheme.symmetric && std::ranges::count(zeros.data, std::byte{0}) == std::ssize(zeros.data)) {
    return absl::OkStatus();
  }
  if (scheme.is_float) return absl::UnimplementedError("zero points of floats are not supported");
  const int half = 1 << (InfoOf(layout.format.codec).bits - 1);
  for (const std::byte zero : zeros.data) {
    const auto value = std::to_integer<int8_t>(zero);
    if (value >= -half && value < half) continue;
    return Invalid("%s holds %d: expected %d to %d", kPart, value, -half, half - 1);
  }
  layout.zero_points = [=, data = zeros.data, block_rows = scheme.block.rows] {
    std::vector<uint8_t> unsigned_zeros(groups * rows);
    for (int64_t row = 0; row < rows; ++row) {
      const std::span<const std::byte> zero_row = data.subspan(row / block_rows * groups);
      for (int64_t group = 0; group < groups; ++group) {
        unsigned_zeros[group * rows + row] = ElementAt<int8_t>(zero_row, group) + half;
      }
    }
    return unsigned_zeros;
  };
  return absl::OkStatus();
}

absl::StatusOr<PackedLayout> TakePackedIntegers(const Scheme& scheme, ModuleTensors& module) {
  ASSIGN_OR_RETURN(
      const StoredTensor codes,
      module.Take("weight_packed", {"I32"}, {ModuleTensors::kAny, ModuleTensors::kAny}));
  ASSIGN_OR_RETURN(const StoredTensor shape, module.Take("weight_shape", {"I64", "I32"}, {2}));
  const auto size = [&](int axis) -> int64_t {
    return shape.dtype == "I64" ? ElementAt<int64_t>(shape.data, axis)
                                : ElementAt<int32_t>(shape.data, axis);
  };
  if (size(0) != codes.shape[0] || size(1) < 1 || size(1) > kWholeRow) {
    return Invalid("weight_shape holds [%d, %d]: expected %d rows of 1 to %d inputs", size(0),
                   size(1), codes.shape[0], kWholeRow);
  }
  ASSIGN_OR_RETURN(const Packing packing, PackingOf(scheme.bits, size(1), codes.shape[1]));
  PackedLayout layout{.type = absl::StrFormat("INT%d", scheme.bits),
                      .rows = size(0),
                      .columns = size(1),
                      .format = {IntegerCodec(scheme.bits)},
                      .codes = PackedCodes(codes, packing)};
  RETURN_IF_ERROR(TakeZeroPoints(scheme, packing, module, layout));
  return layout;
}

absl::StatusOr<PackedLayout> TakeCodes(const Scheme& scheme, ModuleTensors& module) {
  if (!scheme.is_float && module.Find("weight_packed") != nullptr) {
    return TakePackedIntegers(scheme, module);
  }
  ASSIGN_OR_RETURN(PackedLayout layout,
                   scheme.IsFp4() ? TakeFp4Codes(module, "weight_packed")
                                  : TakeByteCodes(module, {scheme.is_float ? "F8_E4M3" : "I8"}));
  if (scheme.IsFp4()) layout.type = scheme.IsNvfp4() ? "NVFP4" : "MXFP4";
  RETURN_IF_ERROR(TakeZeroPoints(scheme, std::nullopt, module, layout));
  return layout;
}

absl::StatusOr<PackedLayout> TakeCompressed(const Scheme& scheme, ModuleTensors& module) {
  ASSIGN_OR_RETURN(PackedLayout layout, TakeCodes(scheme, module));
  layout.type = "compressed-tensors " + layout.type;
  float factor = 1;
  if (scheme.IsNvfp4() || module.Find("weight_global_scale") != nullptr) {
    ASSIGN_OR_RETURN(const StoredTensor divisor,
                     module.TakeVector("weight_global_scale", kFloatTypes, 1));
    factor = 1 / FloatAt(divisor, 0);
    if (factor == 0) return Invalid("weight_global_scale is infinite");
  }
  RETURN_IF_ERROR(TakeScales(module, "weight_scale", scheme.block, layout, factor));
  if (scheme.has_act_order || module.Find("weight_g_idx") != nullptr) {
    ASSIGN_OR_RETURN(const StoredTensor indices,
                     module.Take("weight_g_idx", {"I32"}, {layout.columns}));
    // compressed-tensors fills weight_g_idx with -1 until it is set.
    if (std::ranges::count(indices.data, std::byte{0xFF}) < std::ssize(indices.data)) {
      layout.g_idx = indices;
    }
  }
  return layout;
}

absl::StatusOr<ScaleBlock> ReadBlock(const Json& weights) {
  ASSIGN_OR_RETURN(
      const std::string strategy,
      GetChoice(weights, "strategy", {"tensor", "channel", "group", "tensor_group", "block"}));
  if (strategy == "block") {
    ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, GetBlockSize(weights, "block_structure"));
    if (sizes.empty()) return Invalid("\"block_structure\" is missing");
    return ScaleBlock{std::min(sizes[0], kAll), sizes[1]};
  }
  if (strategy == "tensor" || (strategy.empty() && !IsSet(weights, "group_size"))) {
    return ScaleBlock{kAll, kAll};
  }
  ASSIGN_OR_RETURN(const int64_t group_size, GetGroupSize(weights, "group_size"));
  return ScaleBlock{1, strategy == "channel" ? kAll : group_size};
}

absl::StatusOr<Scheme> ReadScheme(const Json& weights) {
  ASSIGN_OR_RETURN(const std::string type, GetChoice(weights, "type", {"int", "float"}));
  ASSIGN_OR_RETURN(const int64_t bits, GetMember<int64_t>(weights, "num_bits", 8));
  ASSIGN_OR_RETURN(const bool symmetric, GetMember<bool>(weights, "symmetric", true));
  RETURN_IF_ERROR(RefuseIfSet(weights, "dynamic", "weights that are rounded at run time"));
  const bool is_float = type == "float";
  if (is_float ? (bits != 4 && bits != 8) || !symmetric : bits < 1 || bits > 8) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s %ss of %d bits are not supported: expected integers of up to 8, or symmetric floats "
        "of 4 or 8",
        symmetric ? "symmetric" : "asymmetric", is_float ? "float" : "integer", bits));
  }
  ASSIGN_OR_RETURN(const ScaleBlock block, ReadBlock(weights));
  const std::string order = GetMember<std::string>(weights, "actorder").value_or("");
  return Scheme{static_cast<int>(bits), is_float, symmetric, block,
                order == "group" || order == "dynamic"};
}

// Refuses "dense" among others: its weights are stored unquantized, for the library to round at run
// time.
absl::Status CheckFormatName(const Json& json) {
  return GetChoice(
             json, "format",
             {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
              "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"})
      .status();
}

// Rotations of weights alone, such as SpinQuant's R1 and R2, are already in the stored values.
absl::Status CheckTransforms(const Json& transforms) {
  ASSIGN_OR_RETURN(const auto groups, GetObjects(transforms, "config_groups"));
  if (groups.empty()) return Invalid("\"config_groups\" is missing");
  for (const auto& [name, group] : groups) {
    ASSIGN_OR_RETURN(const std::vector<const Json*> uses, GetObjectList(*group, "apply"));
    for (const Json* use : uses) {
      ASSIGN_OR_RETURN(const std::string location, GetMember<std::string>(*use, "location"));
      if (location == "weight_input" || location == "weight_output") continue;
      return absl::UnimplementedError(absl::StrFormat(
          "%s asks for a rotation of the activations, at %s, which is not supported", Quoted(name),
          Quoted(location)));
    }
  }
  return absl::OkStatus();
}

struct Schemes {
  absl::Status Add(const Json& settings, const Json& group) {
    const Json* weights = FindMember(group, "weights");
    if (weights == nullptr) return absl::OkStatus();
    RETURN_IF_ERROR(CheckFormatName(IsSet(group, "format") ? group : settings));
    ASSIGN_OR_RETURN(const Scheme scheme, ReadScheme(*weights));
    ASSIGN_OR_RETURN(const std::vector<std::string> names, GetList<std::string>(group, "targets"));
    for (const std::string& name : names) {
      RETURN_IF_ERROR(targets.Add(name, static_cast<int>(schemes.size())));
    }
    schemes.push_back(scheme);
    return absl::OkStatus();
  }

  absl::StatusOr<PackedLayout> operator()(ModuleTensors& module) const {
    // Targets name modules as they were in memory, which for experts is not always as in the file.
    if (schemes.size() == 1) return TakeCompressed(schemes[0], module);
    ASSIGN_OR_RETURN(const std::optional<int> number,
                     targets.Find(module.name(), module.IsEmbedding() ? "Embedding" : "Linear"));
    if (!number) return Invalid("it has scales, but is the target of none of \"config_groups\"");
    return TakeCompressed(schemes[*number], module);
  }

  std::vector<Scheme> schemes;
  TargetMatcher targets;
};

}  // namespace

absl::StatusOr<Importer> CompressedTensorsImporter(const Json& settings) {
  if (IsSet(settings, "transform_config")) {
    RETURN_IF_ERROR(WithContext(CheckTransforms(*FindMember(settings, "transform_config")),
                                "transform_config"));
  }
  RETURN_IF_ERROR(RefuseIfSet(settings, "moe_sparsity_config", "pruned experts"));
  if (const Json* sparsity = FindMember(settings, "sparsity_config")) {
    RETURN_IF_ERROR(
        WithContext(GetChoice(*sparsity, "format", {"dense"}).status(), "sparsity_config"));
  }
  Schemes schemes;
  bool activations = IsSet(settings, "kv_cache_scheme");
  ASSIGN_OR_RETURN(const auto groups, GetObjects(settings, "config_groups"));
  for (const auto& [name, group] : groups) {
    RETURN_IF_ERROR(WithContext(schemes.Add(settings, *group), "the group " + Quoted(name)));
    activations =
        activations || IsSet(*group, "input_activations") || IsSet(*group, "output_activations");
  }
  return Importer{.marker_tensors = {"weight_scale", "weight_packed"},
                  .take = std::move(schemes),
                  .quantizes_activations = activations};
}

}  // namespace bitsift::checkpoint
