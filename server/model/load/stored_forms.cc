#include "server/model/load/stored_forms.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/quant/quantize.h"

namespace bitsift::model {
namespace {

std::string WithoutAliases(std::string name, const CheckpointNames& names) {
  for (const auto& [stored, ours] : names.endings) {
    if (!name.ends_with(stored)) continue;
    name.replace(name.size() - stored.size(), stored.size(), ours);
    break;
  }
  for (const auto& [stored, ours] : names.aliases) {
    if (name.starts_with(stored)) return ours + name.substr(stored.size());
  }
  return name;
}

std::string OurName(const std::string& stored, const ModelSpec& model) {
  const CheckpointNames& names = model.checkpoint;
  std::string name = WithoutAliases(stored, names);
  const auto is_alias = [&](const auto& alias) { return stored.starts_with(alias.stored); };
  const bool is_whole = name.starts_with(names.body) || name.starts_with(model.head.names.output) ||
                        std::ranges::any_of(names.aliases, is_alias);
  return is_whole ? name : names.body + name;
}

// `rows` rows from `first` of each head's part of a matrix, perhaps transposed head by head.
checkpoint::StoredWeight HeadParts(const checkpoint::StoredWeight& fused, int64_t heads,
                                   int64_t first, int64_t rows, bool transposed) {
  const int64_t columns = fused.shape[1];
  checkpoint::StoredWeight parts = fused;
  parts.shape = {heads, transposed ? columns : rows, transposed ? rows : columns};
  // Groups run along the rows, so only a matrix of floats can be transposed with no loss. Decoding
  // also applies an input map, which latent attention does not take.
  if (IsQuantized(fused.format.codec) && (transposed || fused.may_map_inputs))
    parts.format = {Codec::kF32};
  parts.may_map_inputs = false;
  parts.import = [=, format = parts.format](ThreadPool& pool) -> absl::StatusOr<QuantMatrix> {
    ASSIGN_OR_RETURN(const QuantMatrix whole, fused.import(pool));
    QuantMatrix all(format, heads * (transposed ? columns : rows), transposed ? rows : columns);
    for (int64_t head = 0; head < heads; ++head) {
      QuantMatrix part = whole.Rows(head * (whole.rows() / heads) + first, rows);
      if (part.format() != format) {
        ASSIGN_OR_RETURN(part, Quantize(part, format, pool));
      }
      if (transposed) part = part.Transposed();
      for (int64_t row = 0; row < part.rows(); ++row)
        all.CopyRow(head * part.rows() + row, part, row);
    }
    return all;
  };
  return parts;
}

// Of one layer.
class FormMatcher {
 public:
  FormMatcher(const ModelSpec& model, int layer, TensorsByName& weights,
              std::deque<checkpoint::StoredWeight>& derived)
      : model_(model),
        prefix_(model.checkpoint.LayerPrefix(layer)),
        weights_(weights),
        derived_(derived) {}

  absl::Status operator()(const auto& /*block*/) const { return absl::OkStatus(); }

  absl::Status operator()(DeltaNetSpec& net) const {
    const auto choose = [&](bool& fuses, std::string_view fused, std::string_view separate) {
      if (Find(fused) != nullptr) fuses = true;
      if (Find(separate) != nullptr) fuses = false;
    };
    choose(net.fuses_gates, net.names.fused_qkv_and_gates, net.names.qkv);
    choose(net.fuses_steps, net.names.fused_strengths_and_steps, net.names.steps);
    return absl::OkStatus();
  }

  absl::Status operator()(MixtureSpec& mixture) const {
    using Storage = MixtureSpec::Storage;
    const MixtureSpec::Names& names = mixture.names;
    if (Find(absl::StrFormat("%s.0.%s", names.experts, names.output)) != nullptr)
      mixture.storage = Storage::kEach;
    const auto* stacked = Find(absl::StrFormat("%s.%s", names.experts, names.stacked_output));
    if (stacked == nullptr) return absl::OkStatus();
    if (mixture.storage == Storage::kEach) mixture.storage = Storage::kStacked;
    // `transformers` has turned some families' stacks round, and only their shapes tell.
    const int64_t width = mixture.latent_size > 0 ? mixture.latent_size : model_.hidden_size;
    if (width != mixture.size && stacked->shape.size() == 3)
      mixture.storage = stacked->shape[2] == width ? Storage::kTransposed : Storage::kStacked;
    return absl::OkStatus();
  }

  absl::Status operator()(LatentAttentionSpec& attention) const {
    const LatentAttentionSpec::Names& names = attention.names;
    const LatentShape& shape = attention.shape;
    const std::string name = NameOf(names.fused_expansion);
    const auto fused = weights_.extract(name);
    if (Find(names.key_expansion) != nullptr) return absl::OkStatus();
    if (!fused) return Invalid("the tensor %s is missing", name);
    const checkpoint::StoredWeight& stored = *fused.mapped();
    const std::vector<int64_t> expected = {
        int64_t{shape.heads} * (shape.key_size + shape.value_size), shape.latent_size};
    if (!stored.import || stored.shape != expected) {
      return Invalid("the tensor %s is %s [%s], but config.json calls for weights of [%s]", name,
                     stored.type, absl::StrJoin(stored.shape, ", "), absl::StrJoin(expected, ", "));
    }
    weights_[NameOf(names.key_expansion)] =
        &derived_.emplace_back(HeadParts(stored, shape.heads, 0, shape.key_size, true));
    weights_[NameOf(names.value_expansion)] = &derived_.emplace_back(
        HeadParts(stored, shape.heads, shape.key_size, shape.value_size, false));
    return absl::OkStatus();
  }

 private:
  std::string NameOf(std::string_view module) const {
    return absl::StrFormat("%s%s.weight", prefix_, module);
  }

  const checkpoint::StoredWeight* Find(std::string_view module) const {
    const auto found = weights_.find(NameOf(module));
    return found == weights_.end() ? nullptr : found->second;
  }

  const ModelSpec& model_;
  std::string prefix_;
  TensorsByName& weights_;
  std::deque<checkpoint::StoredWeight>& derived_;
};

}  // namespace

bool IsUnused(const std::string& stored, const ModelSpec& model) {
  const CheckpointNames& names = model.checkpoint;
  if (model.is_mtp_head() && !WithoutAliases(stored, names).starts_with(names.body)) return true;
  const std::string ours = OurName(stored, model);
  const auto starts_name = [&](std::string_view start) { return stored.starts_with(start); };
  const auto ends_name = [&](std::string_view ending) { return stored.ends_with(ending); };
  const auto starts_ours = [&](const std::string& start) {
    return ours.starts_with(names.body) &&
           ours.compare(names.body.size(), start.size(), start) == 0;
  };
  return std::ranges::any_of(names.other_parts, starts_name) ||
         std::ranges::any_of(names.buffers, ends_name) ||
         std::ranges::any_of(names.unused, starts_ours);
}

bool IsOfMtpHead(const std::string& stored, const ModelSpec& model) {
  return stored.starts_with("mtp.") ||
         OurName(stored, model).starts_with(model.checkpoint.LayerPrefix(model.layer_count()));
}

absl::StatusOr<TensorsByName> NameWeights(const checkpoint::Checkpoint& checkpoint,
                                          const ModelSpec& model) {
  TensorsByName weights;
  for (const auto& [name, tensor] : checkpoint.weights) {
    if (!IsUnused(name, model) && !weights.emplace(OurName(name, model), &tensor).second)
      return Invalid("the tensor %s is stored under two names", name);
  }
  return weights;
}

absl::Status MatchStoredForms(ModelSpec& model, TensorsByName& weights,
                              std::deque<checkpoint::StoredWeight>& derived) {
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    const FormMatcher matcher(model, layer, weights, derived);
    for (BlockSpec& block : model.layers[layer].blocks) RETURN_IF_ERROR(std::visit(matcher, block));
  }
  return absl::OkStatus();
}

}  // namespace bitsift::model
