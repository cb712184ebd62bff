#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/architectures.h"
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

// "MODULE.PART", or "blk.LAYER.MODULE.PART".
struct TensorName {
  static std::optional<TensorName> Parse(std::string_view text) {
    const std::vector<std::string> words =
        absl::StrSplit(absl::string_view(text.data(), text.size()), absl::MaxSplits('.', 4));
    if (words.size() == 2) return TensorName{"", words[0], words[1]};
    if (words.size() != 4 || words[0] != "blk" || words[1].empty() || words[1].size() > 6 ||
        !std::ranges::all_of(words[1], absl::ascii_isdigit)) {
      return std::nullopt;
    }
    return TensorName{words[1], words[2], words[3]};
  }

  std::string WithPart(std::string_view other) const {
    return absl::StrFormat("%s%s.%s", layer.empty() ? "" : "blk." + layer + ".", module, other);
  }

  std::string layer;
  std::string module;
  std::string part;
};

class WeightNamer {
 public:
  WeightNamer(const Gguf& gguf, const GgufArchitecture& architecture, int64_t head_size)
      : gguf_(gguf), architecture_(architecture), head_size_(head_size) {}

  // The result has no files.
  absl::StatusOr<Checkpoint> NameAll() && {
    for (const auto& [name, tensor] : gguf_.tensors) {
      if (std::ranges::count(kRopeTensors, name) > 0) continue;
      RETURN_IF_ERROR(WithContext(AddTensor(name, tensor), "the tensor " + Quoted(name)));
    }
    Checkpoint checkpoint = {.weights = std::move(weights_)};
    if (activation_scales_ > 0) checkpoint.NoteUnusedActivationScales(activation_scales_);
    return checkpoint;
  }

 private:
  absl::Status NoPartOfModel() const {
    return absl::UnimplementedError(
        absl::StrFormat("it is no part of a %s model that we can run", architecture_.name));
  }

  absl::Status AddTensor(std::string_view text, const Gguf::Tensor& tensor) {
    const TensorName name = TensorName::Parse(text).value_or(TensorName{});
    if (std::ranges::count(kActivationParts, name.part) > 0) {
      ++activation_scales_;
      return absl::OkStatus();
    }
    // The weight reads its scale.
    if (name.part == "scale" && gguf_.tensors.contains(name.WithPart("weight"))) {
      return absl::OkStatus();
    }
    if (name.part != "weight" && name.part != "bias") return NoPartOfModel();
    if (tensor.shape.size() > 3) {
      return Invalid("expected 1 to 3 dimensions, got %d", tensor.shape.size());
    }
    GgufTensorView view = GgufTensorView::Of(tensor);
    if (name.part == "weight") RETURN_IF_ERROR(AttachScales(name.WithPart("scale"), view));
    const auto fused = architecture_.fused_modules.find(name.module);
    const bool is_whole = name.layer.empty() || fused == architecture_.fused_modules.end() ||
                          architecture_.layer_modules.contains(name.module) ||
                          architecture_.expert_modules.contains(name.module);
    return is_whole ? AddModule(name, view) : AddParts(name, view, fused->second);
  }

  // The converter keeps the per-tensor scales of NVFP4 and FP8 beside the weights.
  absl::Status AttachScales(const std::string& name, GgufTensorView& view) const {
    const auto found = gguf_.tensors.find(name);
    if (found == gguf_.tensors.end()) return absl::OkStatus();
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

  absl::Status AddParts(const TensorName& name, const GgufTensorView& whole,
                        GgufFusedTensor::Splitter split) {
    if (whole.shape.size() == 1 && whole.type->weights != 1) {
      return Invalid("a vector of %s blocks cannot be split", whole.type->name);
    }
    ASSIGN_OR_RETURN(const auto parts,
                     split({gguf_.metadata, architecture_, std::stoi(name.layer), whole.rows()}));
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
    const bool is_experts =
        !name.layer.empty() && architecture_.expert_modules.contains(name.module);
    const GgufNameMap& modules = name.layer.empty() ? architecture_.modules
                                 : is_experts       ? architecture_.expert_modules
                                                    : architecture_.layer_modules;
    const auto module = modules.find(name.module);
    if (module == modules.end()) return NoPartOfModel();
    if (!added_.insert(name.WithPart(name.part)).second) {
      return Invalid("%s is stored both alone and fused", name.WithPart(name.part));
    }
    const std::string layer =
        name.layer.empty() ? "" : absl::StrFormat("%s.%s.", architecture_.layers, name.layer);
    const std::string renamed = absl::StrFormat("%s%s.%s", layer, module->second, name.part);
    if (is_experts) return AddExperts(renamed, view);

    if (view.shape.size() > 2) {
      return Invalid("expected 1 or 2 dimensions, got %d", view.shape.size());
    }
    ASSIGN_OR_RETURN(GgufRowOrder order, OrderOf(name.module, view.rows()));
    const bool has_norm_offset = architecture_.adds_one_to_norms && name.module.ends_with("norm");
    weights_[renamed] = view.shape.size() == 1
                            ? GgufVector(view, std::move(order), has_norm_offset ? 1 : 0)
                            : GgufMatrix(view, std::move(order));
    return absl::OkStatus();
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

  absl::Status AddExperts(const std::string& renamed, const GgufTensorView& all) {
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

  const Gguf& gguf_;
  const GgufArchitecture& architecture_;
  const int64_t head_size_;
  StoredWeights weights_;
  std::set<std::string> added_;                   // by their GGUF names
  std::map<std::string, GgufTensorView> stacks_;  // the first module of each, by its new name
  int64_t activation_scales_ = 0;
};

absl::StatusOr<Checkpoint> NameWeights(const Gguf& gguf) {
  ASSIGN_OR_RETURN(const GgufArchitecture* architecture, FindGgufArchitecture(gguf.metadata));
  ASSIGN_OR_RETURN(const int64_t head_size, ReadHeadSize(gguf.metadata, *architecture));
  return WeightNamer(gguf, *architecture, head_size).NameAll();
}

}  // namespace

absl::StatusOr<Checkpoint> OpenGgufCheckpoint(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(Gguf gguf, Gguf::Open(path));
  absl::StatusOr<Checkpoint> checkpoint = NameWeights(gguf);
  RETURN_IF_ERROR(WithContext(checkpoint.status(), path.string()));
  checkpoint->files = std::move(gguf.files);
  return checkpoint;
}

}  // namespace bitsift::checkpoint
