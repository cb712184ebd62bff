#include "server/model/weight_source.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/quant/quantize.h"
#include "kernels/random.h"

namespace bitsift {
namespace {

using TensorsByName = std::map<std::string, const StoredTensor*>;

// The checkpoint's weights, by their names in a model with a head.
absl::StatusOr<TensorsByName> NameWeights(const Checkpoint& checkpoint, const TensorNames& names) {
  TensorsByName weights;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const auto ends_name = [&](std::string_view ending) { return name.ends_with(ending); };
    if (std::ranges::any_of(names.buffers, ends_name)) continue;
    const bool is_whole = name.starts_with(names.body) || name.starts_with(names.head);
    if (!weights.emplace(is_whole ? name : std::string(names.body) + name, &tensor).second) {
      return Invalid("the tensor %s is stored under two names", name);
    }
  }
  return weights;
}

// A tied matrix may be stored as the embedding, as the head, or as both. Leaves the embedding
// alone, and says whether the two are one: a stored head that differs from it is used.
bool Tie(const Checkpoint& checkpoint, const TensorNames& names, TensorsByName& weights) {
  const auto head = weights.find(absl::StrFormat("%s.weight", names.head));
  if (head == weights.end()) return true;
  const std::string embedding = absl::StrFormat("%s%s.weight", names.body, names.embedding);
  const std::span<const std::byte> ours = head->second->data;
  const std::span<const std::byte> theirs =
      weights.emplace(embedding, head->second).first->second->data;
  const bool same =
      ours.size() == theirs.size() && std::memcmp(ours.data(), theirs.data(), ours.size()) == 0;
  checkpoint.Evict(ours);
  if (same) weights.erase(head);
  return same;
}

uint64_t SeedOf(const TensorPart& part, uint64_t seed) {
  for (const char letter : part.tensor.name) seed = RandomBits(seed, letter);
  return RandomBits(seed, part.first_row);
}

QuantMatrix RandomPart(const TensorPart& part, QuantFormat format) {
  const TensorSpec& spec = part.tensor;
  // Products then have about the size of their inputs, through any number of layers.
  const float deviation = spec.role == TensorRole::kVector ? 1 : 1 / std::sqrt(spec.columns);
  return QuantMatrix::Random(format, part.rows, spec.columns, deviation, SeedOf(part, 0));
}

}  // namespace

absl::StatusOr<WeightSource> WeightSource::Open(const std::filesystem::path& folder,
                                                const WeightOptions& options) {
  const auto quantizes = [](std::optional<QuantFormat> format) {
    return format && IsQuantized(format->codec);
  };
  if (options.rounding_seed &&
      (options.random || !(quantizes(options.quantize) || quantizes(options.quantize_head)))) {
    return Invalid("stochastic rounding needs real weights, and a format to quantize them to");
  }
  ASSIGN_OR_RETURN(ModelConfig config, ReadModelConfig(folder));
  WeightSource source(std::move(config), options);
  if (options.random) {
    source.tensors_ = ListTensors(source.config_);
  } else {
    ASSIGN_OR_RETURN(source.checkpoint_, Checkpoint::Open(folder));
    RETURN_IF_ERROR(WithContext(source.MatchCheckpoint(), folder));
  }
  return source;
}

absl::Status WeightSource::MatchCheckpoint() {
  const TensorNames& names = config_.family->tensors;
  ASSIGN_OR_RETURN(TensorsByName unused, NameWeights(*checkpoint_, names));
  config_.tied_head = config_.tied_head && Tie(*checkpoint_, names, unused);
  tensors_ = ListTensors(config_);
  for (const TensorSpec& spec : tensors_) {
    const auto tensor = unused.extract(spec.name);
    if (!tensor) return Invalid("the tensor %s is missing", spec.name);
    ASSIGN_OR_RETURN(stored_[spec.name], Match(spec, *tensor.mapped()));
  }
  const auto is_expert = [](const TensorSpec& spec) {
    return spec.role == TensorRole::kExpertMatrix;
  };
  const auto first_expert = std::ranges::find_if(tensors_, is_expert);
  for (const TensorSpec& spec : tensors_ | std::views::filter(is_expert)) {
    if (FormatOf(spec) != FormatOf(*first_expert)) {
      return Invalid("the experts %s and %s differ in type: choose one with --quantize",
                     first_expert->name, spec.name);
    }
  }
  if (!unused.empty()) {
    return Invalid("the tensor %s is no part of the %s model in config.json (%d such in all)",
                   unused.begin()->first, config_.family->name, unused.size());
  }
  return absl::OkStatus();
}

absl::StatusOr<WeightSource::Stored> WeightSource::Match(const TensorSpec& spec,
                                                         const StoredTensor& tensor) const {
  const absl::StatusOr<QuantFormat> format = ParseFormat(absl::AsciiStrToLower(tensor.dtype));
  if (!format.ok() || IsQuantized(format->codec)) {
    return absl::UnimplementedError(absl::StrFormat(
        "the tensor %s has the type %s: expected F32, F16 or BF16", spec.name, tensor.dtype));
  }
  if (tensor.shape != StoredShape(spec)) {
    return Invalid("the tensor %s has the shape [%s], but config.json calls for [%s]", spec.name,
                   absl::StrJoin(tensor.shape, ", "), absl::StrJoin(StoredShape(spec), ", "));
  }
  return Stored{format->codec, tensor.data};
}

bool WeightSource::IsTransposed(const TensorSpec& spec) const {
  return spec.role == TensorRole::kLayerMatrix && config_.family->tensors.transposed;
}

std::vector<int64_t> WeightSource::StoredShape(const TensorSpec& spec) const {
  if (spec.role == TensorRole::kVector) return {spec.columns};
  if (spec.slices > 0) return {spec.slices, spec.rows / spec.slices, spec.columns};
  if (IsTransposed(spec)) return {spec.columns, spec.rows};
  return {spec.rows, spec.columns};
}

QuantFormat WeightSource::FormatOf(const TensorSpec& spec) const {
  const QuantFormat stored{checkpoint_ ? stored_.at(spec.name).codec : Codec::kBf16};
  const QuantFormat layers = options_.quantize.value_or(stored);
  constexpr QuantFormat kEightBits{Codec::kInt4Plus4, 32};
  switch (spec.role) {
    case TensorRole::kLayerMatrix:
    case TensorRole::kExpertMatrix: return layers;
    case TensorRole::kVocabularyMatrix:
      return options_.quantize_head.value_or(IsQuantized(layers.codec) ? kEightBits : layers);
    case TensorRole::kRouterMatrix:
    case TensorRole::kPositionMatrix: return stored;
    case TensorRole::kVector: break;
  }
  return {Codec::kF32};
}

TensorSummary WeightSource::Summarize(const TensorSpec& spec) const {
  // The fast back ends repeat the scales of a group that is no multiple of 32, for each 16 weights.
  QuantFormat packed = FormatOf(spec);
  if (packed.group_size % (2 * kGroupQuantum) != 0) packed.group_size = kGroupQuantum;
  return {.name = spec.name,
          .shape = StoredShape(spec),
          .stored = checkpoint_ ? FormatName({stored_.at(spec.name).codec}) : "random",
          .format = FormatName(FormatOf(spec)),
          .parameters = spec.rows * spec.columns,
          .bytes = QuantMatrix::BytesOf(packed, spec.rows, spec.columns)};
}

std::span<const std::byte> WeightSource::DataOf(const TensorPart& part) const {
  const std::span<const std::byte> data = stored_.at(part.tensor.name).data;
  const int64_t row_bytes = std::ssize(data) / part.tensor.rows;
  return data.subspan(part.first_row * row_bytes, part.rows * row_bytes);
}

absl::StatusOr<QuantMatrix> WeightSource::Read(const TensorPart& part, ThreadPool& pool) const {
  const TensorSpec& spec = part.tensor;
  const QuantFormat format = FormatOf(spec);
  if (!checkpoint_) return RandomPart(part, format);
  const Codec codec = stored_.at(spec.name).codec;
  const std::byte* data = DataOf(part).data();
  QuantMatrix matrix = IsTransposed(spec)
                           ? QuantMatrix::View(codec, spec.columns, part.rows, data).Transposed()
                           : QuantMatrix::View(codec, part.rows, spec.columns, data);
  if (options_.rounding_seed && IsQuantized(format.codec)) {
    return QuantizeStochastically(matrix, format, SeedOf(part, *options_.rounding_seed), pool);
  }
  if (format != matrix.format()) return Quantize(matrix, format, pool);
  RETURN_IF_ERROR(CheckFinite(matrix, pool));
  return matrix;
}

void WeightSource::Release(const TensorPart& part) const {
  if (checkpoint_) checkpoint_->Evict(DataOf(part));
}

}  // namespace bitsift
