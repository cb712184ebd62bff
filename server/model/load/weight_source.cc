#include "server/model/load/weight_source.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/quant/quantize.h"
#include "kernels/quant/scale_layout.h"
#include "kernels/random.h"
#include "server/model/families/families.h"
#include "server/model/heads/head_rounding.h"
#include "server/model/load/cached_loading.h"
#include "server/model/spec/mtp_spec.h"
#include "server/weight_cache/weight_cache.h"

namespace bitsift::model {
namespace {

bool AreStoredAlike(const checkpoint::StoredWeight& a, const checkpoint::StoredWeight& b) {
  const auto same_bytes = [](std::span<const std::byte> x, std::span<const std::byte> y) {
    return x.size() == y.size() && std::memcmp(x.data(), y.data(), x.size()) == 0;
  };
  return a.type == b.type && std::ranges::equal(a.data, b.data, same_bytes);
}

// A tied matrix may be stored as the embedding, as the head, or as both. Leaves the embedding
// alone, and says whether the two are one: a stored head that differs from it is used.
bool Tie(const checkpoint::Checkpoint& checkpoint, const ModelSpec& model, TensorsByName& weights) {
  const auto head = weights.find(absl::StrFormat("%s.weight", model.head.names.output));
  if (head == weights.end()) return true;
  const std::string embedding =
      absl::StrFormat("%s%s.weight", model.checkpoint.body, model.embedding.names.tokens);
  const checkpoint::StoredWeight& ours = *head->second;
  const checkpoint::StoredWeight& theirs = *weights.emplace(embedding, head->second).first->second;
  const bool same = AreStoredAlike(ours, theirs);
  checkpoint.Evict(ours);
  if (same) weights.erase(head);
  return same;
}

absl::Status MissingError(const std::string& name, const TensorsByName& weights) {
  for (const char* packed : {"qweight", "weight_packed"}) {
    if (!weights.contains(name.substr(0, name.rfind('.') + 1) + packed)) continue;
    return Invalid(
        "the tensor %s is stored quantized, as %s, but config.json has no "
        "\"quantization_config\" that says how to read it",
        name, packed);
  }
  return Invalid("the tensor %s is missing", name);
}

uint64_t SeedOf(const TensorPart& part, uint64_t seed) {
  for (const char letter : part.tensor.name) seed = RandomBits(seed, letter);
  return RandomBits(seed, part.first_row);
}

QuantMatrix RandomPart(const TensorPart& part, QuantFormat format) {
  const TensorSpec& spec = part.tensor;
  // A GEMM's outputs then have about the size of its inputs, through any number of layers.
  const float deviation = spec.role == TensorRole::kVector ? 1 : 1 / std::sqrt(spec.columns);
  return QuantMatrix::Random(format, part.rows, spec.columns, deviation, SeedOf(part, 0));
}

// A stack of experts has many parts, which are all of one format.
std::vector<QuantMatrix> RandomParts(std::span<const TensorPart> parts, QuantFormat format,
                                     ThreadPool& pool) {
  std::vector<QuantMatrix> matrices;
  std::generate_n(std::back_inserter(matrices), parts.size(),
                  [&] { return QuantMatrix(format, 0, 0); });
  pool.ParallelFor(std::ssize(parts), 1, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t i = begin; i < end; ++i) matrices[i] = RandomPart(parts[i], format);
  });
  return matrices;
}

// Neighbouring rows of a view are a view again.
QuantMatrix RowsOf(const QuantMatrix& whole, const TensorPart& part) {
  if (whole.is_view() && part.run == part.rows) {
    return QuantMatrix::View(whole.format().codec, part.rows, whole.columns(),
                             whole.codes(part.first_row).data());
  }
  std::vector<int64_t> rows(part.rows);
  for (int64_t i = 0; i < part.rows; ++i) rows[i] = part.RowOf(i);
  return whole.Rows(rows);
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
  ASSIGN_OR_RETURN(ModelSpec model, ReadModelSpec(folder));
  if (options.vocabulary > 0 && options.vocabulary < model.vocabulary) {
    model.padding_tokens = model.vocabulary - options.vocabulary;
    model.vocabulary = options.vocabulary;
  }
  WeightSource source(folder, std::move(model), options);
  if (options.random) {
    if (!options.quantize && checkpoint::MayBeQuantized(folder)) {
      return Invalid(
          "random weights do not follow a quantized model's own format: name one with --quantize");
    }
    source.tensors_ = ListTensors(source.model_);
    return source;
  }
  if (quantizes(options.quantize) || quantizes(options.quantize_head))
    source.cache_ = OpenCacheEntry(folder, options);
  ModelSpec& spec = source.model_;
  const auto unwanted = [&](const std::string& name) {
    if (!IsUnused(name, spec)) return false;
    if (IsOfMtpHead(name, spec)) source.stores_mtp_head_ = true;
    return true;
  };
  ASSIGN_OR_RETURN(source.checkpoint_, checkpoint::OpenCheckpoint(folder, unwanted));
  if (source.checkpoint_->omits_mtp_head) source.stores_mtp_head_ = true;
  absl::StatusOr<TensorsByName> weights = NameWeights(*source.checkpoint_, spec);
  RETURN_IF_ERROR(WithContext(weights.status(), folder));
  spec.head.tied = spec.head.tied && Tie(*source.checkpoint_, spec, *weights);
  RETURN_IF_ERROR(WithContext(source.MatchTensors(*std::move(weights)), folder));
  source.ExpectInCache();
  return source;
}

absl::StatusOr<WeightSource> WeightSource::OpenMtpHead() const {
  if (!stores_mtp_head_ && !(options_.random && model_.mtp))
    return Invalid("the checkpoint has none");
  if (!model_.mtp) {
    return absl::UnimplementedError(
        absl::StrFormat("that of a %s model is not supported", model_.architecture));
  }
  if (model_.head.mixer)
    return absl::UnimplementedError("`bitsift quantize` has changed its model's hidden states");
  WeightSource source(path_, MtpHeadOf(model_), options_);
  source.tensors_ = ListTensors(source.model_);
  if (options_.random) {
    source.borrowed_ = {source.embedding().name, source.head().name};
    return source;
  }
  const auto unwanted = [&](const std::string& name) { return IsUnused(name, source.model_); };
  ASSIGN_OR_RETURN(source.checkpoint_, checkpoint::OpenMtpCheckpoint(path_, unwanted));
  ASSIGN_OR_RETURN(TensorsByName weights, NameWeights(*source.checkpoint_, source.model_));
  source.Borrow(*this, weights);
  RETURN_IF_ERROR(source.MatchTensors(std::move(weights)));
  source.cache_ = cache_;
  source.ExpectInCache();
  return source;
}

void WeightSource::ExpectInCache() const {
  if (cache_ == nullptr) return;
  for (const TensorSpec& spec : tensors_) {
    if (Quantizes(spec) && !Borrows(spec))
      cache_->Expect(QuantMatrix::BytesOf(FormatOf(spec), spec.rows, spec.columns));
  }
}

// Puts the lender's embedding and LM head among an MTP head's weights, but for one that the head
// has of its own. Some checkpoints store mere copies.
void WeightSource::Borrow(const WeightSource& lender, TensorsByName& weights) {
  for (const auto& [ours, theirs] :
       {std::pair(&embedding(), &lender.embedding()), std::pair(&head(), &lender.head())}) {
    const checkpoint::StoredWeight* const lent = lender.stored_.at(theirs->name);
    const checkpoint::StoredWeight*& own = weights[ours->name];
    if (own != nullptr) {
      const bool is_copy = AreStoredAlike(*own, *lent);
      checkpoint_->Evict(*own);
      lender.Release(*theirs);
      if (!is_copy) continue;
    }
    own = lent;
    borrowed_.insert(ours->name);
  }
}

absl::Status WeightSource::MatchTensors(TensorsByName unused) {
  RETURN_IF_ERROR(MatchStoredForms(model_, unused, derived_));
  tensors_ = ListTensors(model_);
  for (const TensorSpec& spec : tensors_) {
    const auto tensor = unused.extract(spec.name);
    if (!tensor) return MissingError(spec.name, unused);
    stored_[spec.name] = tensor.mapped();
    RETURN_IF_ERROR(Match(spec, *tensor.mapped()));
  }
  // AutoGPTQ gives a bias of zeros to layers that have none.
  std::erase_if(unused, [](const auto& tensor) {
    const std::span<const std::byte> data = tensor.second->data.front();
    return tensor.first.ends_with(".bias") &&
           std::ranges::count(data, std::byte{0}) == std::ssize(data);
  });
  if (!unused.empty()) {
    return Invalid("the tensor %s is no part of the %s model in config.json (%d such in all)",
                   unused.begin()->first, model_.architecture, unused.size());
  }
  return CheckExpertFormats();
}

// One kernel runs a matrix of all the experts.
absl::Status WeightSource::CheckExpertFormats() const {
  for (int layer = 0; layer < model_.layer_count(); ++layer) {
    for (const ModuleSpec& module : DescribeLayer(model_, layer).modules) {
      for (const StackLayout& stack : module.stacks) {
        const TensorSpec& leader = stack[0].tensor;
        const auto other = std::ranges::find_if(stack, [&](const TensorPart& part) {
          return FormatOf(part.tensor) != FormatOf(leader);
        });
        if (leader.role != TensorRole::kExpertMatrix || other == stack.end()) continue;
        return absl::UnimplementedError(absl::StrFormat(
            "%s is %s, but %s is %s: all of a layer's experts need the same type for each matrix",
            leader.name, FormatName(FormatOf(leader)), other->tensor.name,
            FormatName(FormatOf(other->tensor))));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status WeightSource::Match(const TensorSpec& spec,
                                 const checkpoint::StoredWeight& weight) const {
  if (!weight.import) {
    return absl::UnimplementedError(absl::StrFormat(
        "the tensor %s has the type %s: expected F32, F16 or BF16, or quantization settings that "
        "say how to read it",
        spec.name, weight.type));
  }
  if (weight.shape != StoredShape(spec)) {
    return Invalid("the tensor %s has the shape [%s], but config.json calls for [%s]", spec.name,
                   absl::StrJoin(weight.shape, ", "), absl::StrJoin(StoredShape(spec), ", "));
  }
  const QuantFormat wanted = FormatOf(spec);
  if (IsQuantized(weight.format.codec) && wanted != weight.format && wanted.codec != Codec::kF32) {
    return Invalid(
        "the tensor %s is already quantized (%s), and rounding it again would lose more: leave out "
        "%s, or start from the original model",
        spec.name, weight.type,
        spec.role == TensorRole::kVocabularyMatrix ? "--quantize-head" : "--quantize");
  }
  return absl::OkStatus();
}

const TensorSpec& WeightSource::head() const {
  return *std::ranges::find(tensors_.rbegin(), tensors_.rend(), TensorRole::kVocabularyMatrix,
                            &TensorSpec::role);
}

std::vector<std::string> WeightSource::notes() const {
  return checkpoint_ ? checkpoint_->notes : std::vector<std::string>();
}

bool WeightSource::IsTransposed(const TensorSpec& spec) const {
  return spec.transposed && !(checkpoint_ && stored_.at(spec.name)->never_transposed);
}

std::vector<int64_t> WeightSource::StoredShape(const TensorSpec& spec) const {
  std::vector<int64_t> shape = spec.StoredShape();
  if (IsTransposed(spec)) std::swap(shape[shape.size() - 2], shape.back());
  return shape;
}

QuantFormat WeightSource::FormatOf(const TensorSpec& spec) const {
  const QuantFormat stored =
      checkpoint_ ? stored_.at(spec.name)->format : QuantFormat{Codec::kBf16};
  const QuantFormat layers = options_.quantize.value_or(stored);
  constexpr QuantFormat kEightBits{Codec::kInt4Plus4, 32};
  switch (spec.role) {
    case TensorRole::kLayerMatrix:
    case TensorRole::kExpertMatrix: return layers;
    case TensorRole::kPerLayerTable:
      return IsQuantized(layers.codec) && !IsQuantized(stored.codec) ? QuantFormat{Codec::kInt8, 32}
                                                                     : layers;
    case TensorRole::kVocabularyMatrix:
      if (IsQuantized(stored.codec)) return options_.quantize_head.value_or(stored);
      return options_.quantize_head.value_or(IsQuantized(layers.codec) ? kEightBits : layers);
    case TensorRole::kRouterMatrix:
    case TensorRole::kMixerMatrix:
    case TensorRole::kPositionMatrix: return stored;
    case TensorRole::kVector: break;
  }
  return {Codec::kF32};
}

bool WeightSource::Quantizes(const TensorSpec& spec) const {
  return checkpoint_ && !IsQuantized(stored_.at(spec.name)->format.codec) &&
         IsQuantized(FormatOf(spec).codec);
}

TensorSummary WeightSource::Summarize(const TensorSpec& spec) const {
  const QuantFormat packed = PackedFormat(FormatOf(spec));
  return {.name = spec.name,
          .shape = StoredShape(spec),
          .stored = checkpoint_ ? stored_.at(spec.name)->type : "random",
          .format = FormatName(FormatOf(spec)),
          .parameters = spec.rows * spec.columns,
          .bytes = QuantMatrix::BytesOf(packed, spec.rows, spec.columns),
          .imported = checkpoint_ && IsQuantized(stored_.at(spec.name)->format.codec) &&
                      IsQuantized(packed.codec)};
}

absl::StatusOr<QuantMatrix> WeightSource::Import(const TensorSpec& spec, ThreadPool& pool) const {
  ASSIGN_OR_RETURN(QuantMatrix matrix, stored_.at(spec.name)->import(pool));
  if (!IsTransposed(spec)) return matrix;
  if (spec.slices == 0) return matrix.Transposed();
  QuantMatrix stack(matrix.format(), spec.rows, spec.columns);
  pool.ParallelFor(spec.slices, 1, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t i = begin; i < end; ++i) {
      const QuantMatrix slice = matrix.Rows(i * spec.columns, spec.columns).Transposed();
      for (int64_t row = 0; row < slice.rows(); ++row)
        stack.CopyRow(i * slice.rows() + row, slice, row);
    }
  });
  return stack;
}

absl::StatusOr<QuantMatrix> WeightSource::Cached(
    const TensorPart& part, std::string_view variant,
    absl::FunctionRef<absl::StatusOr<QuantMatrix>()> convert, ThreadPool& pool) const {
  if (cache_ == nullptr || !Quantizes(part.tensor)) return convert();
  std::string name = absl::StrFormat("%s%s%s %d:%d:%d", variant, model_.is_mtp_head() ? "MTP " : "",
                                     part.tensor.name, part.first_row, part.run, part.stride);
  return cache_->Get({std::move(name), FormatOf(part.tensor), part.rows, part.tensor.columns},
                     convert, pool);
}

absl::StatusOr<QuantMatrix> WeightSource::Convert(const TensorPart& part, QuantMatrix matrix,
                                                  ThreadPool& pool, Precision favoured) const {
  const QuantFormat format = FormatOf(part.tensor);
  if (format == matrix.format()) {
    RETURN_IF_ERROR(CheckFinite(matrix, pool));
    return matrix;
  }
  if (options_.rounding_seed && IsQuantized(format.codec)) {
    return QuantizeStochastically(matrix, format, SeedOf(part, *options_.rounding_seed), pool);
  }
  return Quantize(matrix, format, pool, favoured);
}

absl::StatusOr<std::vector<QuantMatrix>> WeightSource::Read(std::span<const TensorPart> parts,
                                                            ThreadPool& pool) const {
  if (!checkpoint_) return RandomParts(parts, FormatOf(parts[0].tensor), pool);
  // Neighbouring parts of one tensor share its import.
  std::optional<QuantMatrix> whole;
  std::string_view imported;  // the name of `whole`
  const auto read = [&](const TensorPart& part) -> absl::StatusOr<QuantMatrix> {
    if (part.tensor.name != imported) {
      ASSIGN_OR_RETURN(whole, Import(part.tensor, pool));
      imported = part.tensor.name;
    }
    return Convert(part, part.run == whole->rows() ? std::move(*whole) : RowsOf(*whole, part),
                   pool);
  };
  std::vector<QuantMatrix> matrices;
  for (const TensorPart& part : parts) {
    absl::StatusOr<QuantMatrix> matrix = Cached(part, "", [&] { return read(part); }, pool);
    RETURN_IF_ERROR(WithContext(matrix.status(), "the tensor " + part.tensor.name));
    matrices.push_back(*std::move(matrix));
  }
  return matrices;
}

// A band of rows at a time, as all their differences in f32 would be four times the result's size.
absl::StatusOr<QuantMatrix> WeightSource::ConvertCentred(const TensorPart& part,
                                                         const QuantMatrix& rows,
                                                         const QuantMatrix& mean,
                                                         ThreadPool& pool) const {
  constexpr int64_t kBandRows = 1024;
  QuantMatrix result(FormatOf(part.tensor), rows.rows(), rows.columns());
  for (int64_t first = 0; first < rows.rows(); first += kBandRows) {
    const TensorPart band{part.tensor, first, std::min(kBandRows, rows.rows() - first)};
    // A centred head's rows differ little and meet large inputs, so its logits need every bit.
    ASSIGN_OR_RETURN(
        const QuantMatrix rounded,
        Convert(band, SubtractRow(RowsOf(rows, band), mean, pool), pool, Precision::kFull));
    for (int64_t i = 0; i < band.rows; ++i) result.CopyRow(first + i, rounded, i);
  }
  return result;
}

absl::StatusOr<CentredMatrix> WeightSource::ReadCentred(const TensorPart& part,
                                                        ThreadPool& pool) const {
  ASSIGN_OR_RETURN(QuantMatrix whole, Import(part.tensor, pool));
  QuantMatrix rows = part.run == whole.rows() ? std::move(whole) : RowsOf(whole, part);
  std::optional<QuantMatrix> mean = DominantMeanRow(rows);
  const auto convert = [&] {
    return mean ? ConvertCentred(part, rows, *mean, pool) : Convert(part, std::move(rows), pool);
  };
  absl::StatusOr<QuantMatrix> matrix = Cached(part, mean ? "centred " : "", convert, pool);
  RETURN_IF_ERROR(WithContext(matrix.status(), "the tensor " + part.tensor.name));
  return CentredMatrix{*std::move(matrix), std::move(mean)};
}

absl::StatusOr<std::vector<float>> WeightSource::ReadVectors(std::span<const TensorSpec> specs,
                                                             ThreadPool& pool) const {
  std::vector<float> values;
  for (const TensorSpec& spec : specs) {
    // It has a row for each index of all but its last dimension.
    TensorPart whole{spec};
    whole.tensor.columns = spec.StoredShape().back();
    whole.rows = whole.run = whole.stride = spec.columns / whole.tensor.columns;
    ASSIGN_OR_RETURN(const auto vector, Read({&whole, 1}, pool));
    std::vector<float> stored(spec.columns);
    for (int64_t row = 0; row < whole.rows; ++row) {
      const int64_t width = whole.tensor.columns;
      vector[0].DecodeRow(row, std::span(stored).subspan(row * width, width));
    }
    for (int64_t i = 0; i < spec.columns; ++i) {
      values.push_back(stored[spec.order.StoredIndex(i)] + spec.added);
    }
  }
  return values;
}

void WeightSource::Release(const TensorSpec& spec) const {
  if (checkpoint_) checkpoint_->Evict(*stored_.at(spec.name));
}

}  // namespace bitsift::model
