// GPTQ, as AutoGPTQ and GPTQModel write it. With b bits, N outputs and K inputs:
//
//   qweight  [K * b / word][N]       each column is a stream of codes
//   qzeros   [groups][N * b / word]  each row is a stream of zero points, less 1 in version 1
//   scales   [groups][N]
//   g_idx    [K]                     the group of each input
//
// GPTQModel's "dynamic" gives modules their own bits and groups, by the first expression that
// matches. Saving config.json sorts the expressions, so we go by the shapes instead.
#include <algorithm>
#include <array>
#include <memory>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/importers/gptq_version.h"
#include "server/checkpoint/importers/methods.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

constexpr std::array kWidths = {2, 3, 4, 8};

// How a writer of version 1 subtracted 1 from each zero point. The ways differ only where a zero
// point was 0.
enum class Decrement {
  kNone,
  kByWord,   // GPTQModel subtracts from the whole word, which borrows from the next field
  kByField,  // modulo the field's range
};

struct GptqSettings {
  int bits;
  int64_t group_size;
  GptqVersion label = GptqVersion::kV1;
  bool by_gptqmodel;
  bool needs_g_idx;
};

// Shared by a checkpoint's modules. `version` is set once all the modules are taken.
struct VersionEvidence {
  std::vector<ZeroPointSummary> modules;
  GptqVersion version = GptqVersion::kV1;
};

struct ZeroPoints {
  std::vector<uint8_t> Read(Decrement decrement) const;

  StoredTensor tensor;
  int bits;
  int word_bytes;
  int64_t rows;
};

std::vector<uint8_t> ZeroPoints::Read(Decrement decrement) const {
  const int mask = (1 << bits) - 1;
  std::vector<std::byte> stream(tensor.shape[1] * word_bytes);
  std::vector<uint8_t> zeros(tensor.shape[0] * rows);
  for (int64_t group = 0; group < tensor.shape[0]; ++group) {
    std::ranges::copy(tensor.data.subspan(group * stream.size(), stream.size()), stream.begin());
    // Adds 1 to every field of a word, with carries: 0xFF / mask has a 1 in each field of a byte.
    for (size_t at = 0; decrement == Decrement::kByWord && at < stream.size(); at += word_bytes) {
      int carry = 0;
      for (std::byte& fields : std::span(stream).subspan(at, word_bytes)) {
        const int sum = std::to_integer<int>(fields) + 0xFF / mask + carry;
        fields = static_cast<std::byte>(sum);
        carry = sum >> 8;
      }
    }
    UnpackCodes(stream, bits, std::span(zeros).subspan(group * rows, rows));
  }
  if (decrement == Decrement::kByField) {
    for (uint8_t& zero : zeros) zero = (zero + 1) & mask;
  }
  return zeros;
}

// A symmetric matrix is imported without zero points, so it gets the kernels of our own formats.
void SetZeroPoints(const GptqSettings& settings, const ZeroPoints& points,
                   const std::shared_ptr<VersionEvidence>& evidence, PackedLayout& layout) {
  evidence->modules.push_back(ZeroPointSummary::Of(points.Read(Decrement::kNone), points.bits));
  if (evidence->modules.back().symmetric) return;
  const Decrement in_v1 =
      settings.by_gptqmodel && points.bits != 3 ? Decrement::kByWord : Decrement::kByField;
  layout.zero_points = [=] {
    return points.Read(evidence->version == GptqVersion::kV1 ? in_v1 : Decrement::kNone);
  };
}

absl::StatusOr<std::vector<std::string>> SettleVersion(const GptqSettings& settings,
                                                       VersionEvidence& evidence) {
  ASSIGN_OR_RETURN(evidence.version, FindGptqVersion(evidence.modules, settings.label));
  std::vector<std::string> notes;
  if (evidence.version != settings.label) {
    notes.push_back(absl::StrFormat(
        "the GPTQ zero points are labelled v%d, but their values show them to be v%d",
        static_cast<int>(settings.label), static_cast<int>(evidence.version)));
  }
  if (evidence.version == GptqVersion::kV1 && !settings.by_gptqmodel &&
      std::ranges::any_of(evidence.modules, &ZeroPointSummary::has_all_ones)) {
    notes.emplace_back(
        "some GPTQ zero points are 0, which AutoGPTQ cannot store without damaging their "
        "neighbours: if the output is poor, quantize the model again with GPTQModel");
  }
  return notes;
}

// Transposes qweight, filling a cache line of each row at a time. A row may end within its last
// word.
template <int WordBytes>
PackedLayout::RowFiller TransposedWords(std::span<const std::byte> words) {
  return [=](int64_t first, int64_t end, QuantMatrix& matrix) {
    const int64_t rows = matrix.rows();
    const int64_t whole = matrix.row_bytes() / WordBytes * WordBytes;
    for (int64_t line = 0; line < whole; line += 64) {
      for (int64_t row = first; row < end; ++row) {
        std::byte* codes = matrix.mutable_codes(row).data();
        for (int64_t at = line; at < std::min(line + 64, whole); at += WordBytes) {
          std::memcpy(codes + at, &words[at * rows + row * WordBytes], WordBytes);
        }
      }
    }
    for (int64_t row = first; whole < matrix.row_bytes() && row < end; ++row) {
      std::memcpy(&matrix.mutable_codes(row)[whole], &words[whole * rows + row * WordBytes],
                  matrix.row_bytes() - whole);
    }
  };
}

absl::StatusOr<int> BitsOf(int stated, int64_t inputs, int64_t words, int word_bits) {
  const auto fits = [&](int bits) {
    return CeilDiv(inputs * bits, word_bits) == words && (bits != 3 || word_bits == 32);
  };
  if (fits(stated)) return stated;
  const auto* bits = std::ranges::find_if(kWidths, fits);
  if (bits != kWidths.end()) return *bits;
  return Invalid("qweight has %d words of %d bits for %d inputs: expected 2, 3, 4 or 8 bits each",
                 words, word_bits, inputs);
}

// The settings' group size, unless qzeros shows that the module has its own, which g_idx then
// gives.
int64_t GroupSizeOf(int64_t stated, const StoredTensor& zeros, const PackedLayout& layout) {
  const int64_t groups = zeros.shape[0];
  if (groups == 1) return layout.columns;
  if (CeilDiv(layout.columns, stated) == groups || !layout.g_idx) return stated;
  int64_t members = 0;
  for (int64_t input = 0; input < layout.columns; ++input) {
    members += ElementAt<int32_t>(layout.g_idx->data, input) == 0 ? 1 : 0;
  }
  return members;
}

absl::StatusOr<PackedLayout> TakeGptq(const GptqSettings& settings,
                                      const std::shared_ptr<VersionEvidence>& evidence,
                                      ModuleTensors& module) {
  if (module.IsEmbedding()) {
    return absl::UnimplementedError(
        "a GPTQ embedding is not supported, as its groups run across tokens");
  }
  ASSIGN_OR_RETURN(
      const StoredTensor codes,
      module.Take("qweight", {"I32", "I16", "I8"}, {ModuleTensors::kAny, ModuleTensors::kAny}));
  const auto word_bytes = static_cast<int>(std::ssize(codes.data) / ElementsOf(codes));
  const int word_bits = 8 * word_bytes;
  PackedLayout layout{.rows = codes.shape[1],
                      .columns = codes.shape[0] * word_bits / settings.bits};
  if (settings.needs_g_idx || module.Find("g_idx") != nullptr) {
    ASSIGN_OR_RETURN(layout.g_idx, module.Take("g_idx", {"I32"}, {ModuleTensors::kAny}));
    layout.columns = layout.g_idx->shape[0];
  }
  ASSIGN_OR_RETURN(const int bits,
                   BitsOf(settings.bits, layout.columns, codes.shape[0], word_bits));
  layout.type = absl::StrFormat("GPTQ %d-bit", bits);
  layout.format.codec = IntegerCodec(bits);
  layout.codes = word_bytes == 4   ? TransposedWords<4>(codes.data)
                 : word_bytes == 2 ? TransposedWords<2>(codes.data)
                                   : TransposedWords<1>(codes.data);

  ASSIGN_OR_RETURN(const StoredTensor zeros,
                   module.Take("qzeros", {codes.dtype},
                               {ModuleTensors::kAny, CeilDiv(layout.rows * bits, word_bits)}));
  const int64_t group_size = GroupSizeOf(settings.group_size, zeros, layout);
  RETURN_IF_ERROR(TakeScales(module, "scales", {1, group_size}, layout, 1, ScaleOrder::kByGroup));
  if (CeilDiv(layout.columns, group_size) != zeros.shape[0]) {
    return Invalid("qzeros has %d groups: expected %d", zeros.shape[0],
                   CeilDiv(layout.columns, group_size));
  }
  SetZeroPoints(settings, {zeros, bits, word_bytes, layout.rows}, evidence, layout);
  return layout;
}

// Checks the settings of the whole model, or of one override in "dynamic", and returns their bits.
absl::StatusOr<int> CheckedBits(const Json& json, std::optional<int64_t> fallback) {
  RETURN_IF_ERROR(RefuseIfSet(json, "rotation", "a rotation of the activations"));
  RETURN_IF_ERROR(RefuseIfSet(json, "adapter", "a low-rank adapter"));
  ASSIGN_OR_RETURN(const int64_t bits, GetMember<int64_t>(json, "bits", fallback));
  if (std::ranges::count(kWidths, bits) > 0) return static_cast<int>(bits);
  return absl::UnimplementedError(
      absl::StrFormat("\"bits\": %d is not supported: expected 2, 3, 4 or 8", bits));
}

absl::StatusOr<GptqVersion> ReadLabel(const Json& json) {
  RETURN_IF_ERROR(RefuseIfSet(json, "is_marlin_format", "the marlin layout"));
  ASSIGN_OR_RETURN(const std::string old,
                   GetChoice(json, "checkpoint_format", {"gptq", "gptq_v2"}));
  ASSIGN_OR_RETURN(const std::string format, GetChoice(json, "format", {"gptq", "gptq_v2"}));
  if (!old.empty() && !format.empty() && old != format) {
    return Invalid("\"checkpoint_format\" is %s, but \"format\" is %s", old, format);
  }
  return old == "gptq_v2" || format == "gptq_v2" ? GptqVersion::kV2 : GptqVersion::kV1;
}

absl::StatusOr<bool> IsByGptqModel(const Json& json) {
  const Json* meta = FindMember(json, "meta");
  if (meta == nullptr) return false;
  const auto names_it = [](const std::string& tool) { return tool.starts_with("gptqmodel:"); };
  // GPTQModel's first releases name one tool, and later ones a list.
  if (const auto tool = GetMember<std::string>(*meta, "quantizer"); tool.ok()) {
    return names_it(*tool);
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> tools, GetList<std::string>(*meta, "quantizer"));
  return std::ranges::any_of(tools, names_it);
}

}  // namespace

absl::StatusOr<Importer> GptqImporter(const Json& settings) {
  GptqSettings gptq{};
  ASSIGN_OR_RETURN(gptq.label, ReadLabel(settings));
  ASSIGN_OR_RETURN(gptq.bits, CheckedBits(settings, std::nullopt));
  ASSIGN_OR_RETURN(gptq.group_size, GetGroupSize(settings, "group_size"));
  ASSIGN_OR_RETURN(gptq.by_gptqmodel, IsByGptqModel(settings));
  ASSIGN_OR_RETURN(const auto overrides, GetObjects(settings, "dynamic"));
  // The oldest files have no g_idx. With one group, the order of the inputs does not matter.
  gptq.needs_g_idx = IsSet(settings, "desc_act") && gptq.group_size != kWholeRow;
  for (const auto& [pattern, own] : overrides) {
    const std::string context = "the override " + Quoted(pattern);
    RETURN_IF_ERROR(WithContext(CheckedBits(*own, gptq.bits).status(), context));
    RETURN_IF_ERROR(WithContext(GetGroupSize(*own, "group_size").status(), context));
    // An override that only leaves modules out changes nothing for the others.
    for (const char* key : {"bits", "group_size", "desc_act"})
      gptq.needs_g_idx = gptq.needs_g_idx || IsSet(*own, key);
  }
  const auto evidence = std::make_shared<VersionEvidence>();
  return Importer{.marker_tensors = {"qweight"},
                  .take = [=](ModuleTensors& module) { return TakeGptq(gptq, evidence, module); },
                  .finish = [=] { return SettleVersion(gptq, *evidence); },
                  .quantizes_activations = IsSet(settings, "activation")};
}

}  // namespace bitsift::checkpoint
