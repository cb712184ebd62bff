#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/architectures/architectures.h"
#include "server/checkpoint/gguf/architectures/rope.h"
#include "server/checkpoint/gguf/config.h"
#include "server/checkpoint/gguf/gguf.h"
#include "server/checkpoint/gguf/tensor_view.h"

namespace bitsift::checkpoint {
namespace {

// The most weights in a model, counting each expert's matrices. The largest mixtures have under a
// third as many.
constexpr size_t kMaxWeights = 1 << 18;

// The parts of a module that serve only to quantize activations or the KV cache.
constexpr auto kActivationParts =
    std::to_array<std::string_view>({"input_scale", "k_scale", "v_scale"});

// Undoes the converter's permutation of q and k, which interleaves the two halves of each head.
GgufRowOrder UnpermuteHeads(int64_t head_size) {
  return [head_size, half = head_size / 2](int64_t row) {
    const int64_t within = row % head_size;
    return row - within + 2 * (within % half) + within / half;
  };
}

// The file has all queries, then all keys, then all values. Hugging Face has the three of each head
// together.
GgufRowOrder HeadByHead(int64_t head_size, int64_t rows) {
  return [head_size, third = rows / 3](int64_t row) {
    const int64_t run = row / head_size;
    return run % 3 * third + run / 3 * head_size + row % head_size;
  };
}

// "MODULE.PART" or "MODULE", perhaps after "blk.LAYER.". A module's name may have dots.
struct TensorName {
  static TensorName Parse(std::string_view text) {
    TensorName name;
    constexpr std::string_view kBlock = "blk.";
    const size_t end = text.find('.', kBlock.size());
    if (text.starts_with(kBlock) && end != std::string_view::npos) {
      const std::string_view digits = text.substr(kBlock.size(), end - kBlock.size());
      if (!digits.empty() && digits.size() <= 6 &&
          std::ranges::all_of(digits, absl::ascii_isdigit)) {
        name.layer = digits;
        text.remove_prefix(end + 1);
      }
    }
    const size_t dot = text.rfind('.');
    name.module = text.substr(0, dot);
    if (dot != std::string_view::npos) name.part = text.substr(dot + 1);
    return name;
  }

  std::string WithPart(std::string_view other) const {
    return absl::StrFormat("%s%s.%s", layer.empty() ? "" : "blk." + layer + ".", module, other);
  }

  std::string WithoutLayer() const { return part.empty() ? module : module + "." + part; }

  std::string layer;
  std::string module;
  std::string part;
};

class WeightNamer {
 public:
  WeightNamer(const GgufSettings& settings, const Json& config, GgufPart part)
      : settings_(settings),
        gguf_(settings.file()),
        architecture_(settings.architecture()),
        config_(config),
        part_(part),
        head_size_(config.value("head_dim", int64_t{0})) {}

  // The result has no files.
  absl::StatusOr<Checkpoint> NameAll() && {
    for (const auto& [name, tensor] : gguf_.tensors) {
      if (std::ranges::count(kRopeTensors, name) > 0) continue;
      RETURN_IF_ERROR(WithContext(AddTensor(name, tensor), "the tensor " + Quoted(name)));
    }
    Checkpoint checkpoint = {.weights = std::move(weights_), .omits_mtp_head = omits_mtp_head_};
    if (activation_scales_ > 0) checkpoint.NoteUnusedActivationScales(activation_scales_);
    return checkpoint;
  }

 private:
  absl::Status NoPartOfModel() const {
    return absl::UnimplementedError(
        absl::StrFormat("it is no part of a %s model that we can run", architecture_.name));
  }

  absl::Status AddTensor(std::string_view text, const Gguf::Tensor& tensor) {
    const TensorName name = TensorName::Parse(text);
    const int64_t layer = name.layer.empty() ? 0 : std::stoi(name.layer);
    if (layer >= settings_.stored_layers()) return NoPartOfModel();
    if (part_ == GgufPart::kMtpHead && layer != settings_.layers()) return absl::OkStatus();
    if (part_ == GgufPart::kModel && layer >= settings_.layers()) {
      omits_mtp_head_ = true;
      return absl::OkStatus();
    }
    if (tensor.shape.size() > 3) {
      return Invalid("expected 1 to 3 dimensions, got %d", tensor.shape.size());
    }
    GgufTensorView view = GgufTensorView::Of(tensor);
    if (name.part == "weight") RETURN_IF_ERROR(AttachScales(name, view));
    const auto special = architecture_.special_tensors.find(name.WithoutLayer());
    if (special != architecture_.special_tensors.end())
      return AddSpecial(Prefix(name) + std::string(special->second.name), special->second.form,
                        view);
    if (std::ranges::count(kActivationParts, name.part) > 0) {
      ++activation_scales_;
      return absl::OkStatus();
    }
    // The weight reads its scale.
    if (name.part == "scale" && gguf_.tensors.contains(name.WithPart("weight"))) {
      return absl::OkStatus();
    }
    if (name.part != "weight" && name.part != "bias") return NoPartOfModel();
    const auto fused = architecture_.fused_modules.find(name.module);
    const bool is_whole = name.layer.empty() || fused == architecture_.fused_modules.end() ||
                          architecture_.layer_modules.contains(name.module) ||
                          architecture_.stacked_modules.contains(name.module);
    return is_whole ? AddModule(name, view) : AddParts(name, view, fused->second);
  }

  // The converter keeps the per-tensor scales of NVFP4 and FP8 beside the weights.
  absl::Status AttachScales(const TensorName& weight, GgufTensorView& view) const {
    const std::string name = weight.WithPart("scale");
    const auto found = gguf_.tensors.find(name);
    if (found == gguf_.tensors.end() ||
        architecture_.special_tensors.contains(weight.module + ".scale")) {
      return absl::OkStatus();
    }
    const Gguf::Tensor& scales = found->second;
    if (!IsQuantized(view.type->format.codec)) {
      return absl::UnimplementedError(absl::StrFormat(
          "it is %s, and only a quantized tensor may have %s", view.type->name, Quoted(name)));
    }
    const int64_t count = view.shape.size() == 3 ? view.shape[0] : 1;
    if (scales.type->name != "F32" || scales.shape != std::vector{count}) {
      return Invalid("%s must be a vector of %d F32", Quoted(name), count);
    }
    view.scales = scales.data;
    return absl::OkStatus();
  }

  bool IsBesideMtpLayer(const TensorName& name) const {
    return part_ == GgufPart::kMtpHead && architecture_.mtp_modules.contains(name.module);
  }

  std::string Prefix(const TensorName& name) const {
    if (part_ == GgufPart::kMtpHead && !architecture_.mtp_prefix.empty())
      return std::string(architecture_.mtp_prefix) + (IsBesideMtpLayer(name) ? "" : "layers.0.");
    return name.layer.empty() ? "" : absl::StrFormat("%s.%s.", architecture_.layers, name.layer);
  }

  absl::Status Add(const std::string& renamed, StoredWeight weight) {
    if (weights_.emplace(renamed, std::move(weight)).second) return absl::OkStatus();
    return Invalid("another tensor stands for %s too", renamed);
  }

  absl::Status AddSpecial(const std::string& renamed, GgufSpecialTensor::Form form,
                          const GgufTensorView& view) {
    using enum GgufSpecialTensor::Form;
    if (view.shape.size() > 2) {
      return Invalid("expected 1 or 2 dimensions, got %d", view.shape.size());
    }
    switch (form) {
      case kVector: return Add(renamed, GgufVector(view.Flattened()));
      case kNegatedExp:
        return Add(renamed, GgufVector(view.Flattened(), {}, [](float x) { return std::log(-x); }));
      case kMatrix: return Add(renamed, GgufMatrix(view.AsMatrix()));
      case kConvolution: {
        StoredWeight weight = GgufMatrix(view.AsMatrix());
        weight.shape.insert(weight.shape.begin() + 1, 1);
        return Add(renamed, std::move(weight));
      }
      case kAlternating: {
        // Tensors come sorted by name, so the gate's is the first.
        const auto [first, is_first] = stacks_.emplace(renamed, view.AsMatrix());
        if (is_first) return absl::OkStatus();
        if (first->second.shape != view.AsMatrix().shape)
          return Invalid("its shape must be that of the other half of %s", renamed);
        return Add(renamed, AlternateGgufValues(first->second, view.AsMatrix()));
      }
      case kSetting: break;
    }
    return absl::OkStatus();
  }

  absl::Status AddParts(const TensorName& name, const GgufTensorView& whole,
                        GgufFusedTensor::Splitter split) {
    if (whole.shape.size() == 1 && whole.type->weights != 1) {
      return Invalid("a vector of %s blocks cannot be split", whole.type->name);
    }
    ASSIGN_OR_RETURN(const auto parts, split({config_, std::stoi(name.layer), whole.rows()}));
    int64_t first = 0;
    for (const auto& [module, rows] : parts) {
      if (rows < 1 || rows > whole.rows() - first) {
        return Invalid("its %d rows leave no room for %s", whole.rows(), module);
      }
      RETURN_IF_ERROR(
          AddModule({name.layer, std::string(module), name.part}, whole.Rows(first, rows)));
      first += rows;
    }
    if (first == whole.rows()) return absl::OkStatus();
    return Invalid("it has %d rows, but its parts have %d", whole.rows(), first);
  }

  absl::Status AddModule(const TensorName& name, const GgufTensorView& view) {
    const bool is_stacked =
        !name.layer.empty() && architecture_.stacked_modules.contains(name.module);
    const GgufNameMap& modules = name.layer.empty()       ? architecture_.modules
                                 : IsBesideMtpLayer(name) ? architecture_.mtp_modules
                                 : is_stacked             ? architecture_.stacked_modules
                                                          : architecture_.layer_modules;
    const auto module = modules.find(name.module);
    if (module == modules.end()) return NoPartOfModel();
    if (!added_.insert(name.WithPart(name.part)).second) {
      return Invalid("%s is stored both alone and fused", name.WithPart(name.part));
    }
    const std::string renamed = absl::StrFormat("%s%s.%s", Prefix(name), module->second, name.part);
    if (is_stacked) return AddStacked(renamed, view);

    if (view.shape.size() > 2) {
      return Invalid("expected 1 or 2 dimensions, got %d", view.shape.size());
    }
    ASSIGN_OR_RETURN(GgufRowOrder order, OrderOf(name.module, view.rows()));
    const bool has_norm_offset = architecture_.adds_one_to_norms && name.module.ends_with("norm");
    if (view.shape.size() == 2) return Add(renamed, GgufMatrix(view, std::move(order)));
    // The 1 was added in f32, so adding it again gives the file's value exactly.
    const GgufValueMap less_one = [](float x) { return x - 1; };
    return Add(renamed, GgufVector(view, std::move(order), has_norm_offset ? less_one : nullptr));
  }

  // The order of a module's rows. Empty if the file's order is Hugging Face's.
  absl::StatusOr<GgufRowOrder> OrderOf(const std::string& module, int64_t rows) const {
    const bool is_permuted =
        architecture_.permutes_qk && (module == "attn_q" || module == "attn_k");
    const bool is_regrouped = architecture_.regroups_qkv && module == "attn_qkv";
    if (!is_permuted && !is_regrouped) return GgufRowOrder();
    if (rows % head_size_ != 0 || (is_permuted ? head_size_ % 2 : rows / head_size_ % 3) != 0) {
      return Invalid("its %d rows do not go with heads of %d", rows, head_size_);
    }
    return is_permuted ? UnpermuteHeads(head_size_) : HeadByHead(head_size_, rows);
  }

  absl::Status AddStacked(const std::string& renamed, const GgufTensorView& all) {
    if (all.shape.size() != 3) return Invalid("expected 3 dimensions, got %d", all.shape.size());
    if (renamed.find("%d") == std::string::npos) return AddStack(renamed, all);
    const int64_t experts = all.shape[0];
    if (weights_.size() + experts > kMaxWeights) return Invalid("%d experts are too many", experts);
    for (int64_t i = 0; i < experts; ++i) {
      weights_[absl::StrReplaceAll(renamed, {{"%d", std::to_string(i)}})] =
          GgufMatrix(all.Expert(i));
    }
    return absl::OkStatus();
  }

  // Tensors come sorted by name, so ffn_gate_exps has been added by the time of ffn_up_exps.
  absl::Status AddStack(const std::string& renamed, const GgufTensorView& all) {
    const auto [entry, is_first] = stacks_.emplace(renamed, all);
    const GgufTensorView& gate = entry->second;
    if (gate.type != all.type || gate.shape != all.shape) {
      return absl::UnimplementedError("its type and shape must be those of ffn_gate_exps");
    }
    weights_[renamed] = is_first ? GgufMatrix(all) : JoinGgufExperts(gate, all);
    return absl::OkStatus();
  }

  const GgufSettings& settings_;
  const Gguf& gguf_;
  const GgufArchitecture& architecture_;
  const Json& config_;
  const GgufPart part_;
  const int64_t head_size_;
  StoredWeights weights_;
  std::set<std::string> added_;                   // by their GGUF names
  std::map<std::string, GgufTensorView> stacks_;  // the first module of each, by its new name
  int64_t activation_scales_ = 0;
  bool omits_mtp_head_ = false;
};

absl::StatusOr<Checkpoint> NameWeights(const Gguf& gguf, GgufPart part) {
  ASSIGN_OR_RETURN(GgufSettings settings, GgufSettings::Of(gguf));
  ASSIGN_OR_RETURN(const Json config, MakeGgufConfig(settings));
  return WeightNamer(settings, config, part).NameAll();
}

}  // namespace

absl::StatusOr<Checkpoint> OpenGgufCheckpoint(const std::filesystem::path& path, GgufPart part) {
  ASSIGN_OR_RETURN(Gguf gguf, Gguf::Open(path));
  absl::StatusOr<Checkpoint> checkpoint = NameWeights(gguf, part);
  RETURN_IF_ERROR(WithContext(checkpoint.status(), path.string()));
  checkpoint->files = std::move(gguf.files);
  return checkpoint;
}

}  // namespace bitsift::checkpoint
