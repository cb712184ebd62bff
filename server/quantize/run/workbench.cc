#include "server/quantize/run/workbench.h"

#include <algorithm>

#include "base/check.h"
#include "base/status.h"
#include "kernels/copies.h"

namespace bitsift::quantizer {
namespace {

constexpr KvType kCacheType = KvType::kF16;

// AssembleModule's loaders. The first failure stays in `status`.
struct Uploader {
  const Weights* stack(const std::vector<QuantMatrix>& matrices) const {
    std::vector<const QuantMatrix*> slices;
    slices.reserve(matrices.size());
    for (const QuantMatrix& matrix : matrices) slices.push_back(&matrix);
    return Keep(backend.Pack(slices), device.matrices);
  }

  const float* vectors(const std::vector<float>& values) const {
    return reinterpret_cast<const float*>(Keep(CopyToDevice(backend, values), device.vectors));
  }

  template <typename Owner>
  Owner::pointer Keep(absl::StatusOr<Owner> made, std::vector<Owner>& owners) const {
    status.Update(made.status());
    return made.ok() ? owners.emplace_back(*std::move(made)).get() : nullptr;
  }

  Backend& backend;
  DeviceModules& device;
  absl::Status& status;
};

}  // namespace

Workbench::Workbench(std::unique_ptr<Backend> backend, const model::ModelSpec& spec, int window,
                     ThreadPool& pool)
    : backend_(std::move(backend)),
      spec_(spec),
      pool_(pool),
      limits_(model::ForwardLimits::For(backend_->device(), std::max<int>(window, kBandFeatures), 1,
                                        window)),
      runner_(*backend_, spec, limits_, kCacheType) {
  for (int layer = 0; layer < spec.layer_count(); ++layer)
    blocks_.push_back(model::DescribeLayer(spec, layer).blocks);
  const std::vector<const model::AttentionSpec*> attentions =
      model::BlocksOf<model::AttentionSpec>(spec);
  for (const model::BlockState& state : model::DescribeState(spec)) {
    const auto reads_it = [&](const auto* attention) { return attention->kv_layer == state.layer; };
    if (std::ranges::none_of(attentions, reads_it)) continue;
    shared_cache_bytes_[state.layer] =
        model::PagesFor(window) * state.PageBytes(*backend_, kCacheType);
  }
}

absl::StatusOr<std::unique_ptr<Workbench>> Workbench::Create(
    std::unique_ptr<Backend> backend, const model::ModelSpec& spec, int window, ThreadPool& pool,
    std::optional<PerLayerEmbedding> per_layer) {
  CHECK(per_layer.has_value() == (spec.embedding.per_layer_size > 0));
  std::unique_ptr<Workbench> bench(new Workbench(std::move(backend), spec, window, pool));
  bench->per_layer_ = std::move(per_layer);
  RETURN_IF_ERROR(bench->Allocate());
  return bench;
}

// Beside the forward pass, there must be room for a MomentSum's GEMM, and for one expert as an MLP.
absl::Status Workbench::Allocate() {
  model::Forward& forward = runner_.forward();
  pass().Begin({.tokens = most_tokens()});
  pass().Add(
      pass().LinearOf({.matrices = {forward.ShapeOf(kBandFeatures, kChunkTokens)}}, nullptr));
  const auto reserve = [&](const auto& expert, int64_t width) {
    const std::vector matrices(expert.gated ? 2 : 1, forward.ShapeOf(expert.size, width));
    RecordExpertHidden({.matrices = matrices}, expert.activation, pass().Temporary<float>(width));
    pass().EndBlock();
  };
  for (const model::MixtureSpec* mixture : model::BlocksOf<model::MixtureSpec>(spec_)) {
    reserve(*mixture, mixture->latent_size > 0 ? mixture->latent_size : spec_.hidden_size);
    if (mixture->shared) reserve(*mixture->shared, spec_.hidden_size);
  }
  RETURN_IF_ERROR(backend_->Reserve(pass().ops()).status());
  return runner_.Allocate(pool_.threads());
}

absl::StatusOr<DeviceModules> Workbench::Upload(std::span<const HostModule> modules) {
  DeviceModules device;
  absl::Status status;
  for (const HostModule& module : modules)
    device.modules.push_back(
        model::AssembleModule(spec_.norm, module, Uploader{*backend_, device, status}));
  RETURN_IF_ERROR(status);
  return device;
}

const model::StepInputs& Workbench::Begin(int64_t tokens) {
  // The embedding does not run, so any tokens will do.
  return runner_.Begin(std::vector<int32_t>(tokens));
}

const model::StepInputs& Workbench::Begin(const Matrix& residual) {
  const model::StepInputs& inputs = Begin(residual.rows());
  backend_->Upload(pass().residual(), residual.data(), residual.size() * sizeof(float));
  return inputs;
}

Matrix Workbench::Fetch(const float* from, int64_t rows, int64_t columns) {
  Matrix values(rows, columns);
  backend_->Download(values.data(), from, values.size() * sizeof(float));
  if (!status().ok()) values.setZero();
  return values;
}

Matrix Workbench::Finish(const float* result, int64_t rows, int64_t columns) {
  runner_.Run(pass().ops());
  return Fetch(result, rows, columns);
}

void Workbench::UploadSideInputs(const model::BlockSpec& block, const Window& window) {
  const auto* attention = std::get_if<model::AttentionSpec>(&block);
  if (attention != nullptr && attention->kv_layer) {
    const std::vector<std::byte>& pages = window.caches.at(*attention->kv_layer);
    backend_->Upload(runner_.StateOf(*attention->kv_layer).pages, pages.data(), std::ssize(pages));
  }
  const auto* input = std::get_if<model::PerLayerInputSpec>(&block);
  if (input == nullptr || !per_layer_) return;
  const int64_t size = spec_.embedding.per_layer_size;
  per_layer_inputs_.setZero(window.residual.rows(), spec_.layer_count() * size);
  per_layer_inputs_.middleCols(input->index * size, size) =
      per_layer_->InputsOf(spec_, input->index, window.tokens, pool_);
  backend_->Upload(pass().per_layer_inputs(), per_layer_inputs_.data(),
                   per_layer_inputs_.size() * sizeof(float));
}

void Workbench::KeepCache(BlockIndex index, Window& window) {
  const auto bytes = shared_cache_bytes_.find(index.layer);
  if (bytes == shared_cache_bytes_.end() ||
      !std::holds_alternative<model::AttentionSpec>(SpecOf(index)))
    return;
  std::vector<std::byte>& pages = window.caches[index.layer];
  pages.resize(bytes->second);
  backend_->Download(pages.data(), runner_.StateOf(index.layer).pages, bytes->second);
  if (!status().ok()) std::ranges::fill(pages, std::byte{0});
}

void Workbench::RunLayer(int layer, const DeviceModules& weights, Window& window) {
  Matrix& residual = window.residual;
  const model::LayerSpec& spec = spec_.layers[layer];
  Begin(residual);
  for (const model::BlockSpec& block : spec.blocks) UploadSideInputs(block, window);
  model::RecordLayer(spec, {weights.modules, blocks_[layer]},
                     runner_.StateOf(model::StateLayerOf(spec_, layer)), pass());
  residual = Finish(pass().residual(), residual.rows(), residual.cols());
  for (int block = 0; block < std::ssize(spec.blocks); ++block) KeepCache({layer, block}, window);
}

const model::BlockSpec& Workbench::SpecOf(BlockIndex index) const {
  return index.changed != nullptr ? *index.changed : spec_.layers[index.layer].blocks[index.block];
}

void Workbench::Record(BlockIndex index, const DeviceModules& weights, const Window& window) {
  const model::BlockModules& place = blocks_[index.layer][index.block];
  Begin(window.residual);
  UploadSideInputs(SpecOf(index), window);
  pass().BeginLayer(spec_.layers[index.layer].wiring);
  model::RecordBlock(SpecOf(index),
                     {std::span(weights.modules).subspan(place.first, place.count),
                      runner_.StateOf(model::StateLayerOf(spec_, index.layer))},
                     pass());
  pass().EndLayer();
}

void Workbench::RunBlock(BlockIndex index, const DeviceModules& weights, Window& window) {
  Record(index, weights, window);
  window.residual = Finish(pass().residual(), window.residual.rows(), window.residual.cols());
  KeepCache(index, window);
}

Matrix Workbench::WriterInputs(BlockIndex index, const DeviceModules& weights, Window& window) {
  Record(index, weights, window);
  const model::Pass::Tap tap = pass().last_write_input();
  runner_.Run(tap.ops);
  KeepCache(index, window);
  const auto& write = std::get<LinearOp>(pass().ops()[tap.ops.size()]);
  return Fetch(tap.values, window.residual.rows(), write.columns());
}

Matrix Workbench::Read(const model::Projection& reader, const Matrix& residual) {
  Begin(residual);
  return Finish(pass().Read(reader), residual.rows(),
                pass().LinearOf(reader, nullptr).output_width());
}

void Workbench::AddToResidual(const model::Projection& writer, const Matrix& input,
                              Matrix& residual) {
  Begin(residual);
  auto* uploaded = pass().Temporary<float>(input.cols());
  backend_->Upload(uploaded, input.data(), input.size() * sizeof(float));
  pass().Write(writer, uploaded);
  residual = Finish(pass().residual(), residual.rows(), residual.cols());
}

HostRoutes Workbench::Route(BlockIndex index, const model::Projection& router,
                            const Matrix& residual) {
  const auto& mixture = std::get<model::MixtureSpec>(SpecOf(index));
  Begin(residual);
  pass().BeginLayer(spec_.layers[index.layer].wiring);
  const Routes chosen = model::RecordRouter(mixture, router, pass());
  runner_.Run(pass().ops());
  const size_t count = residual.rows() * mixture.choices;
  HostRoutes routes{std::vector<int32_t>(count), std::vector<float>(count)};
  backend_->Download(routes.experts.data(), chosen.experts, count * sizeof(int32_t));
  backend_->Download(routes.weights.data(), chosen.weights, count * sizeof(float));
  return status().ok() ? routes : HostRoutes{};
}

const float* Workbench::RecordExpertHidden(const model::Projection& input, Activation activation,
                                           const float* normed) {
  LinearOp op = pass().LinearOf(input, normed);
  op.activation = activation;
  op.gated = input.matrices.size() > 1;
  op.output = pass().Temporary<float>(op.output_width());
  pass().Add(op);
  return op.output;
}

Matrix Workbench::ExpertHidden(const model::Projection& input, Activation activation,
                               const Matrix& normed) {
  Begin(normed.rows());
  auto* uploaded = pass().Temporary<float>(normed.cols());
  backend_->Upload(uploaded, normed.data(), normed.size() * sizeof(float));
  return Finish(RecordExpertHidden(input, activation, uploaded), normed.rows(),
                input.matrices[0]->rows());
}

Matrix Workbench::Logits(const DeviceModules& ends, const Matrix& residual) {
  const model::EndWeights weights = model::EndWeights::Of(spec_, ends.modules);
  const model::Head& head = runner_.forward().head();
  Matrix logits(residual.rows(), spec_.vocabulary);
  for (int64_t first = 0; first < residual.rows(); first += head.logit_rows()) {
    const int rows = std::min<int>(head.logit_rows(), residual.rows() - first);
    const Matrix slice = residual.middleRows(first, rows);
    head.RecordLogits(weights, Begin(slice).sample_tokens, rows, pass());
    logits.middleRows(first, rows) = Finish(head.logits(), rows, logits.cols());
  }
  return logits;
}

}  // namespace bitsift::quantizer
