#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/architectures.h"
#include "server/checkpoint/gguf/gguf.h"

namespace bitsift::checkpoint {
namespace {

using Tensor = Gguf::Tensor;

// From a row or a vector's element in Hugging Face's order to its place in the file.
using Order = std::function<int64_t(int64_t)>;

// The most weights in a model, counting each expert's matrices. The largest mixtures have under a
// third as many.
constexpr size_t kMaxWeights = 1 << 18;

// Undoes the converter's permutation of q and k, which interleaves the two halves of each head.
Order UnpermuteHeads(int64_t head_size) {
  return [head_size, half = head_size / 2](int64_t row) {
    const int64_t within = row % head_size;
    return row - within + 2 * (within % half) + within / half;
  };
}

// The file has all queries, then all keys, then all values. Hugging Face has the three of each head
// together.
Order HeadByHead(int64_t head_size, int64_t rows) {
  return [head_size, third = rows / 3](int64_t row) {
    const int64_t run = row / head_size;
    return run % 3 * third + run / 3 * head_size + row % head_size;
  };
}

int64_t RowsOf(const std::vector<int64_t>& shape) {
  return std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
}

const std::byte* RowOf(const Tensor& tensor, int64_t row) {
  return &tensor.data[row * tensor.type->BytesOf(tensor.shape.back())];
}

// A StoredWeight with every member set but `import`.
StoredWeight Describe(const Tensor& tensor) {
  return {.type = std::string(tensor.type->name),
          .shape = tensor.shape,
          .never_transposed = true,
          .format = tensor.type->format,
          .data = {tensor.data}};
}

StoredWeight Matrix(const Tensor& tensor, Order order) {
  StoredWeight weight = Describe(tensor);
  weight.import = [tensor, order = std::move(order)](ThreadPool& pool) {
    const int64_t rows = RowsOf(tensor.shape);
    const Codec codec = tensor.type->format.codec;
    if (!order && !IsQuantized(codec)) {
      return QuantMatrix::View(codec, rows, tensor.shape.back(), tensor.data.data());
    }
    const auto blocks_of = [&](int64_t row) { return RowOf(tensor, order ? order(row) : row); };
    return ImportBlocks(*tensor.type, rows, tensor.shape.back(), blocks_of, pool);
  };
  return weight;
}

// Subtracts `norm_offset`, the 1 that the converter adds to Gemma's norms. That was added in f32,
// so adding it again gives the file's value exactly.
StoredWeight Vector(const Tensor& tensor, Order order, float norm_offset) {
  StoredWeight weight = Describe(tensor);
  weight.format = {Codec::kF32};
  weight.import = [tensor, order = std::move(order), norm_offset](ThreadPool& pool) {
    const int64_t size = tensor.shape[0];
    std::vector<float> values(size);
    const auto blocks_of = [&](int64_t /*row*/) { return tensor.data.data(); };
    ImportBlocks(*tensor.type, 1, size, blocks_of, pool).DecodeRow(0, values);
    QuantMatrix vector({Codec::kF32}, 1, size);
    for (int64_t i = 0; i < size; ++i) {
      const float value = values[order ? order(i) : i] - norm_offset;
      std::memcpy(&vector.mutable_codes(0)[i * sizeof(value)], &value, sizeof(value));
    }
    return vector;
  };
  return weight;
}

// For each expert, the rows of `gate` and then those of `up`.
StoredWeight JoinExperts(const Tensor& gate, const Tensor& up) {
  StoredWeight weight = Describe(gate);
  weight.shape[1] *= 2;
  weight.data.push_back(up.data);
  weight.import = [gate, up](ThreadPool& pool) {
    const int64_t size = gate.shape[1];
    const auto blocks_of = [&](int64_t row) {
      return RowOf(row / size % 2 == 0 ? gate : up, row / (2 * size) * size + row % size);
    };
    return ImportBlocks(*gate.type, 2 * RowsOf(gate.shape), gate.shape[2], blocks_of, pool);
  };
  return weight;
}

// "MODULE.PART", or "blk.LAYER.MODULE.PART".
struct TensorName {
  static std::optional<TensorName> Parse(std::string_view text) {
    const std::vector<std::string> words =
        absl::StrSplit(absl::string_view(text.data(), text.size()), absl::MaxSplits('.', 4));
    if (words.back() != "weight" && words.back() != "bias") return std::nullopt;
    if (words.size() == 2) return TensorName{"", words[0], words[1]};
    if (words.size() != 4 || words[0] != "blk" || words[1].empty() || words[1].size() > 6 ||
        !std::ranges::all_of(words[1], absl::ascii_isdigit)) {
      return std::nullopt;
    }
    return TensorName{words[1], words[2], words[3]};
  }

  std::string layer;
  std::string module;
  std::string part;
};

class WeightNamer {
 public:
  WeightNamer(const Gguf& gguf, const GgufArchitecture& architecture, int64_t head_size)
      : gguf_(gguf), architecture_(architecture), head_size_(head_size) {}

  absl::StatusOr<StoredWeights> NameAll() && {
    for (const auto& [name, tensor] : gguf_.tensors) {
      if (std::ranges::count(kRopeTensors, name) > 0) continue;
      RETURN_IF_ERROR(WithContext(Add(name, tensor), "the tensor " + Quoted(name)));
    }
    return std::move(weights_);
  }

 private:
  absl::Status Add(std::string_view text, const Tensor& tensor) {
    const TensorName name = TensorName::Parse(text).value_or(TensorName{});
    const bool is_experts =
        !name.layer.empty() && architecture_.expert_modules.contains(name.module);
    const GgufNameMap& modules = name.layer.empty() ? architecture_.modules
                                 : is_experts       ? architecture_.expert_modules
                                                    : architecture_.layer_modules;
    const auto module = modules.find(name.module);
    if (module == modules.end()) {
      return absl::UnimplementedError(
          absl::StrFormat("it is no part of a %s model that we can run", architecture_.name));
    }
    const std::string layer =
        name.layer.empty() ? "" : absl::StrFormat("%s.%s.", architecture_.layers, name.layer);
    const std::string renamed = absl::StrFormat("%s%s.%s", layer, module->second, name.part);
    if (is_experts) return AddExperts(name, renamed, tensor);

    if (tensor.shape.size() > 2) {
      return Invalid("expected 1 or 2 dimensions, got %d", tensor.shape.size());
    }
    ASSIGN_OR_RETURN(Order order, OrderOf(name.module, tensor.shape[0]));
    const bool has_norm_offset = architecture_.adds_one_to_norms && name.module.ends_with("norm");
    weights_[renamed] = tensor.shape.size() == 1
                            ? Vector(tensor, std::move(order), has_norm_offset ? 1 : 0)
                            : Matrix(tensor, std::move(order));
    return absl::OkStatus();
  }

  // The order of a module's rows. Empty if the file's order is Hugging Face's.
  absl::StatusOr<Order> OrderOf(const std::string& module, int64_t rows) const {
    const bool is_permuted =
        architecture_.permutes_qk && (module == "attn_q" || module == "attn_k");
    const bool is_regrouped = architecture_.regroups_qkv && module == "attn_qkv";
    if (!is_permuted && !is_regrouped) return Order();
    if (rows % head_size_ != 0 || (is_permuted ? head_size_ % 2 : rows / head_size_ % 3) != 0) {
      return Invalid("its %d rows do not go with heads of %d", rows, head_size_);
    }
    return is_permuted ? UnpermuteHeads(head_size_) : HeadByHead(head_size_, rows);
  }

  absl::Status AddExperts(const TensorName& name, const std::string& renamed, const Tensor& all) {
    if (all.shape.size() != 3) return Invalid("expected 3 dimensions, got %d", all.shape.size());
    if (renamed.find("%d") == std::string::npos) return AddStack(name, renamed, all);
    const int64_t experts = all.shape[0];
    if (weights_.size() + experts > kMaxWeights) return Invalid("%d experts are too many", experts);
    const size_t bytes = all.data.size() / experts;
    for (int64_t i = 0; i < experts; ++i) {
      const Tensor one = {
          all.type, {all.shape[1], all.shape[2]}, all.data.subspan(i * bytes, bytes)};
      weights_[absl::StrReplaceAll(renamed, {{"%d", std::to_string(i)}})] = Matrix(one, {});
    }
    return absl::OkStatus();
  }

  // Tensors come sorted by name, so ffn_gate_exps has been added by the time of ffn_up_exps.
  absl::Status AddStack(const TensorName& name, const std::string& renamed, const Tensor& all) {
    if (!weights_.contains(renamed)) {
      weights_[renamed] = Matrix(all, {});
      return absl::OkStatus();
    }
    const std::string gate_name = absl::StrFormat("blk.%s.ffn_gate_exps.%s", name.layer, name.part);
    const Tensor& gate = gguf_.tensors.at(gate_name);
    if (gate.type != all.type || gate.shape != all.shape) {
      return absl::UnimplementedError("its type and shape must be those of " + gate_name);
    }
    weights_[renamed] = JoinExperts(gate, all);
    return absl::OkStatus();
  }

  const Gguf& gguf_;
  const GgufArchitecture& architecture_;
  const int64_t head_size_;
  StoredWeights weights_;
};

absl::StatusOr<StoredWeights> NameWeights(const Gguf& gguf) {
  ASSIGN_OR_RETURN(const GgufArchitecture* architecture, FindGgufArchitecture(gguf.metadata));
  ASSIGN_OR_RETURN(const int64_t head_size, ReadHeadSize(gguf.metadata, *architecture));
  return WeightNamer(gguf, *architecture, head_size).NameAll();
}

}  // namespace

absl::StatusOr<Checkpoint> OpenGgufCheckpoint(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(Gguf gguf, Gguf::Open(path));
  absl::StatusOr<StoredWeights> weights = NameWeights(gguf);
  RETURN_IF_ERROR(WithContext(weights.status(), path.string()));
  return Checkpoint{.files = std::move(gguf.files), .weights = *std::move(weights)};
}

}  // namespace bitsift::checkpoint
