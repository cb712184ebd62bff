#include "server/model/fit/declared_tensors.h"

#include <map>
#include <string>
#include <utility>

#include "absl/strings/strip.h"
#include "base/status.h"
#include "kernels/quant/scale_layout.h"

namespace bitsift::model {
namespace {

using checkpoint::DeclaredFormat;
using checkpoint::ModuleKind;

class TensorDeclarer {
 public:
  TensorDeclarer(const WeightSource& source, const checkpoint::DeclaredFormats& formats)
      : source_(source), formats_(formats) {
    const auto latents = BlocksOf<LatentAttentionSpec>(source.model());
    if (!latents.empty()) latent_ = latents.front()->names;
  }

  // Nothing if the tensor is not quantized.
  absl::StatusOr<std::optional<DeclaredFormat>> StoredAs(const TensorSpec& spec) {
    const std::optional<ModuleKind> kind = KindOf(spec);
    if (!kind) return std::nullopt;
    const std::vector<std::string> names = NamesOf(spec);
    auto known = known_.find(names.front());
    if (known == known_.end()) {
      ASSIGN_OR_RETURN(auto format, formats_.Of(names, *kind, spec.columns));
      known = known_.emplace(names.front(), std::move(format)).first;
    }
    std::optional<DeclaredFormat> stored = known->second;
    // As in stored_forms.cc, the keys' half of a fused expansion is decoded to be transposed.
    if (stored && !formats_.is_native() && Is(spec, latent_.key_expansion))
      stored->format = {Codec::kF32};
    return stored;
  }

 private:
  static std::string ModuleOf(const TensorSpec& spec) {
    return std::string(absl::StripSuffix(spec.name, ".weight"));
  }

  static bool Is(const TensorSpec& spec, std::string_view module) {
    return !module.empty() && ModuleOf(spec).ends_with(module);
  }

  std::optional<ModuleKind> KindOf(const TensorSpec& spec) const {
    switch (spec.role) {
      case TensorRole::kLayerMatrix: return ModuleKind::kLinear;
      case TensorRole::kExpertMatrix: return ModuleKind::kExpert;
      case TensorRole::kPerLayerTable: return ModuleKind::kEmbedding;
      case TensorRole::kVocabularyMatrix:
        return spec.name == source_.embedding().name ? ModuleKind::kEmbedding : ModuleKind::kHead;
      case TensorRole::kRouterMatrix:
      case TensorRole::kMixerMatrix:
      case TensorRole::kPositionMatrix: return ModuleKind::kOther;
      case TensorRole::kVector: break;
    }
    return std::nullopt;
  }

  // What the settings may call the tensor's module. A layer's experts are all stored alike, so the
  // first stands for the rest, and they may be stacked or not.
  std::vector<std::string> NamesOf(const TensorSpec& spec) const {
    const std::string module = ModuleOf(spec);
    std::vector<std::string> names = {module};
    constexpr std::string_view kExperts = ".experts.";
    if (const size_t at = module.find(kExperts); at != std::string::npos) {
      const std::string experts = module.substr(0, at + kExperts.size());
      if (spec.slices == 0) names = {experts + "0" + module.substr(module.rfind('.'))};
      names.insert(names.end(), {experts + "0.down_proj", experts + "down_proj"});
    }
    for (const std::string_view half : {latent_.key_expansion, latent_.value_expansion}) {
      if (!Is(spec, half)) continue;
      names.push_back(
          module.substr(0, module.size() - half.size()).append(latent_.fused_expansion));
    }
    for (const std::string& name : std::vector(names)) {
      for (const auto& [stored, ours] : source_.model().checkpoint.aliases) {
        if (name.starts_with(ours)) names.push_back(stored + name.substr(ours.size()));
      }
    }
    return names;
  }

  const WeightSource& source_;
  const checkpoint::DeclaredFormats& formats_;
  LatentAttentionSpec::Names latent_;
  std::map<std::string, std::optional<DeclaredFormat>> known_;
};

DeclaredFormat Plain(QuantFormat format) { return {FormatName(format), format}; }

bool StaysAsStored(TensorRole role) {
  return role == TensorRole::kRouterMatrix || role == TensorRole::kMixerMatrix ||
         role == TensorRole::kPositionMatrix;
}

absl::StatusOr<QuantFormat> ImportedFormat(const TensorSpec& spec, const DeclaredFormat& stored,
                                           const WeightOptions& options) {
  const bool is_head = spec.role == TensorRole::kVocabularyMatrix;
  const QuantFormat wanted =
      (is_head ? options.quantize_head : options.quantize).value_or(stored.format);
  if (wanted == stored.format || wanted.codec == Codec::kF32) return wanted;
  return Invalid("the tensor %s is already quantized (%s): leave out %s", spec.name, stored.type,
                 is_head ? "--quantize-head" : "--quantize");
}

}  // namespace

absl::StatusOr<DeclaredTensors> DeclareTensors(const WeightSource& source,
                                               const checkpoint::DeclaredFormats& formats,
                                               const WeightOptions& options) {
  TensorDeclarer declarer(source, formats);
  DeclaredTensors declared;
  int64_t most_parameters = 0;
  for (const TensorSpec& spec : source.tensors()) {
    ASSIGN_OR_RETURN(const std::optional<DeclaredFormat> quantized, declarer.StoredAs(spec));
    // Only `bitsift quantize` makes a mixer.
    const DeclaredFormat stored = quantized.value_or(
        Plain(spec.role == TensorRole::kMixerMatrix ? QuantFormat{Codec::kF16} : formats.plain()));
    QuantFormat format = StaysAsStored(spec.role) ? stored.format : source.FormatOf(spec);
    if (quantized && !StaysAsStored(spec.role)) {
      ASSIGN_OR_RETURN(format, ImportedFormat(spec, stored, options));
    }
    TensorSummary& tensor = declared.tensors.emplace_back(source.Summarize(spec));
    tensor.stored = stored.type;
    tensor.format = FormatName(format);
    tensor.bytes = QuantMatrix::BytesOf(PackedFormat(format), spec.rows, spec.columns);
    tensor.imported = quantized && IsQuantized(format.codec);
    declared.stored_bytes += QuantMatrix::BytesOf(stored.format, spec.rows, spec.columns);
    if (spec.role == TensorRole::kVocabularyMatrix) declared.head_format = format;
    const bool of_layer =
        spec.role == TensorRole::kLayerMatrix || spec.role == TensorRole::kExpertMatrix;
    if (of_layer && tensor.parameters > most_parameters) {
      most_parameters = tensor.parameters;
      declared.layer_format = format;
    }
  }
  return declared;
}

}  // namespace bitsift::model
