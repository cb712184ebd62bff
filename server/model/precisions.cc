#include "server/model/precisions.h"

#include <algorithm>

#include "base/status.h"
#include "server/model/divergence.h"
#include "server/model/head_rounding.h"

namespace bitsift {
namespace {

// Every load pays for the short probe, which shows whether anything is amiss. The long one finds
// each key channel's mean and range.
constexpr int kShortProbeTokens = 16;
constexpr int kLongProbeTokens = 256;
constexpr int kInputProbeTokens = 48;

// The KL divergence that rounding inputs to 8 bits may add. Eight-bit weights cost 0.0003 to 0.002.
constexpr double kMostInputDivergence = 0.003;

// Narrower weights lose so much more than their inputs do that wider inputs would not show.
bool HasByteIntegerLayers(const ModelWeights& weights) {
  const Codec codec = weights.layers[0].qkv.matrices[0]->format().codec;
  return codec == Codec::kInt8 || codec == Codec::kInt4Plus4;
}

// The median over the tokens. Seeded tokens leave a mixture's routers near ties far more often than
// text does, and about half of them then show little but a changed route. So a mixture gets the
// median of its better half.
absl::StatusOr<double> InputRoundingDivergence(Backend& backend, const ModelConfig& config,
                                               const ModelWeights& weights) {
  ProbeOptions options{.tokens = kInputProbeTokens, .wants_logits = true};
  ASSIGN_OR_RETURN(const ProbeOutputs narrow, RunProbe(backend, config, weights, options));
  options.input_bits = 16;
  ASSIGN_OR_RETURN(const ProbeOutputs wide, RunProbe(backend, config, weights, options));
  const size_t vocabulary = config.vocabulary;
  std::vector<double> divergences;
  for (size_t first = 0; first < wide.logits.size(); first += vocabulary) {
    const double divergence = KlDivergence(std::span(wide.logits).subspan(first, vocabulary),
                                           std::span(narrow.logits).subspan(first, vocabulary));
    divergences.push_back(std::isnan(divergence) ? 0 : divergence);
  }
  const auto median =
      divergences.begin() + std::ssize(divergences) / (config.experts.count > 0 ? 4 : 2);
  std::ranges::nth_element(divergences, median);
  return *median;
}

}  // namespace

absl::StatusOr<Precisions> ChoosePrecisions(const WeightSource& source, Backend& backend,
                                            const ModelWeights& weights,
                                            const ModelOptions& options) {
  const ModelConfig& config = source.config();
  const KvType wanted = options.kv_type;
  Precisions chosen = Precisions::AsAsked(config, options);
  if (options.weights.random) return chosen;

  if (backend.device().rounds_inputs && HasByteIntegerLayers(weights)) {
    ASSIGN_OR_RETURN(const double divergence, InputRoundingDivergence(backend, config, weights));
    if (divergence > kMostInputDivergence) {
      chosen.input_bits = 16;
      chosen.notes.emplace_back(
          "activations keep 16 bits, as 8 would cost this model more than its weights' rounding "
          "does; prompts take longer");
    }
  }

  bool needs_smoothing = wanted == KvType::kInt8 || wanted == KvType::kFp8;
  if (wanted == KvType::kF16 || source.Quantizes(source.head())) {
    const auto check_f16 = [&](const AttentionSample& sample) {
      if (wanted == KvType::kF16 && !TakesPlainF16(sample)) needs_smoothing = true;
    };
    ASSIGN_OR_RETURN(const ProbeOutputs outputs,
                     RunProbe(backend, config, weights,
                              {.tokens = kShortProbeTokens, .visit_layer = check_f16}));
    // The first token attends only to itself, and is like no other.
    const auto inputs = std::span(outputs.normed).subspan(config.hidden_size);
    ThreadPool pool(options.threads);
    ASSIGN_OR_RETURN(chosen.head_bias, CorrectiveHeadBias(source, backend, weights, inputs, pool));
  }
  if (!needs_smoothing) return chosen;

  chosen.kv_formats.clear();
  const auto choose_format = [&](const AttentionSample& sample) {
    chosen.kv_formats.push_back(ChooseKvFormat(sample, wanted));
  };
  RETURN_IF_ERROR(
      RunProbe(backend, config, weights, {.tokens = kLongProbeTokens, .visit_layer = choose_format})
          .status());
  if (const auto note = DescribeExceptions(chosen.kv_formats, wanted))
    chosen.notes.push_back(*note);
  return chosen;
}

}  // namespace bitsift
