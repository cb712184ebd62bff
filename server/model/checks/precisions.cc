#include "server/model/checks/precisions.h"

#include <algorithm>

#include "base/status.h"
#include "server/model/checks/divergence.h"
#include "server/model/heads/head_rounding.h"

namespace bitsift::model {
namespace {

// Every load pays for the short probe, which shows whether anything is amiss. The long one finds
// each key channel's mean and range.
constexpr int kShortProbeTokens = 16;
constexpr int kInputProbeTokens = 48;

// The KL divergence that rounding inputs to 8 bits may add. Eight-bit weights cost 0.0003 to 0.002.
constexpr double kMostInputDivergence = 0.002;

// Narrower weights lose so much more than their inputs do that wider inputs would not show.
bool HasByteIntegerLayers(const WeightSource& source) {
  int64_t lead = 0;  // of such weights over narrower ones
  for (const TensorSpec& spec : source.tensors()) {
    if (spec.role != TensorRole::kLayerMatrix && spec.role != TensorRole::kExpertMatrix) continue;
    const Codec codec = source.FormatOf(spec).codec;
    if (codec == Codec::kInt8 || codec == Codec::kInt4Plus4) lead += spec.rows * spec.columns;
    if (InfoOf(codec).bits < 8) lead -= spec.rows * spec.columns;
  }
  return lead > 0;
}

// The median over the tokens. Seeded tokens leave a mixture's routers near ties far more often than
// text does, and most of them then show little but a changed route. So a mixture gets the median of
// its best quarter.
absl::StatusOr<double> InputRoundingDivergence(Backend& backend, const ModelSpec& model,
                                               const ModelWeights& weights,
                                               std::span<const float> hidden_states) {
  ProbeOptions options{
      .tokens = kInputProbeTokens, .wants_logits = true, .hidden_states = hidden_states};
  ASSIGN_OR_RETURN(const ProbeOutputs narrow, RunProbe(backend, model, weights, options));
  options.input_bits = 16;
  ASSIGN_OR_RETURN(const ProbeOutputs wide, RunProbe(backend, model, weights, options));
  return DivergenceQuantile(wide.logits, narrow.logits, model.vocabulary,
                            BlocksOf<MixtureSpec>(model).empty() ? 0.5 : 0.125);
}

}  // namespace

absl::StatusOr<Precisions> ChoosePrecisions(const WeightSource& source, Backend& backend,
                                            const ModelWeights& weights,
                                            const ModelOptions& options,
                                            std::span<const float> hidden_states) {
  const ModelSpec& model = source.model();
  const KvType wanted = options.kv_type;
  Precisions chosen = Precisions::AsAsked(model, options);
  if (!BlocksOf<LatentAttentionSpec>(model).empty() && LatentKvType(wanted) != wanted)
    chosen.notes.emplace_back("the KV cache is f16, as latent attention takes no 8-bit type");
  if (options.weights.random) return chosen;

  if (backend.device().rounds_inputs && HasByteIntegerLayers(source)) {
    ASSIGN_OR_RETURN(const double divergence,
                     InputRoundingDivergence(backend, model, weights, hidden_states));
    if (divergence > kMostInputDivergence) {
      chosen.input_bits = 16;
      chosen.notes.emplace_back(
          "activations keep 16 bits, as 8 would cost this model more than its weights' rounding "
          "does; prompts take longer");
    }
  }

  const auto probe = [&](int tokens, const auto& visit) {
    return RunProbe(backend, model, weights,
                    {.tokens = tokens, .hidden_states = hidden_states, .visit_layer = visit});
  };
  bool needs_smoothing = wanted == KvType::kInt8 || wanted == KvType::kFp8;
  if (wanted == KvType::kF16 || IsQuantized(source.FormatOf(source.head()).codec)) {
    const auto check_f16 = [&](const AttentionSample& sample) {
      if (wanted == KvType::kF16 && !TakesPlainF16(sample)) needs_smoothing = true;
    };
    ASSIGN_OR_RETURN(const ProbeOutputs outputs, probe(kShortProbeTokens, check_f16));
    // The first token attends only to itself, and is like no other.
    const auto inputs = std::span(outputs.normed).subspan(model.hidden_size);
    const std::vector<float> mean = DominantMean(inputs, model.hidden_size);
    chosen.coarse_head = mean.empty() && weights.ends.head_mean == nullptr;
    ThreadPool pool(options.threads);
    ASSIGN_OR_RETURN(chosen.head_bias,
                     CorrectiveHeadBias(source, backend, weights.ends, mean, pool));
  }
  if (!needs_smoothing || BlocksOf<AttentionSpec>(model).empty()) return chosen;

  const auto choose_format = [&](const AttentionSample& sample) {
    KvFormat& format = chosen.kv_formats[sample.layer];
    format = sample.borrows_keys ? WidenKvFormat(sample, format) : ChooseKvFormat(sample, wanted);
  };
  RETURN_IF_ERROR(probe(Precisions::kLongProbeTokens, choose_format).status());
  if (const auto note = DescribeExceptions(chosen.kv_formats, wanted))
    chosen.notes.push_back(*note);
  return chosen;
}

absl::StatusOr<std::vector<float>> SampleHiddenStates(const ModelSpec& model, Backend& backend,
                                                      const ModelWeights& weights) {
  ASSIGN_OR_RETURN(ProbeOutputs outputs,
                   RunProbe(backend, model, weights, {.tokens = kShortProbeTokens}));
  return std::move(outputs.normed);
}

}  // namespace bitsift::model
