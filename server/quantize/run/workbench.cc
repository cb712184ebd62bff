#include "server/quantize/run/workbench.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/copies.h"

namespace bitsift::quantizer {
namespace {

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
      runner_(*backend_, spec, limits_, KvType::kF16) {
  for (int layer = 0; layer < spec.layer_count(); ++layer)
    blocks_.push_back(model::DescribeLayer(spec, layer).blocks);
}

absl::StatusOr<std::unique_ptr<Workbench>> Workbench::Create(std::unique_ptr<Backend> backend,
                                                             const model::ModelSpec& spec,
                                                             int window, ThreadPool& pool) {
  std::unique_ptr<Workbench> bench(new Workbench(std::move(backend), spec, window, pool));
  RETURN_IF_ERROR(bench->Allocate());
  return bench;
}

// Beside the forward pass, there must be room for a MomentSum's GEMM, and for one expert as an MLP.
absl::Status Workbench::Allocate() {
  model::Forward& forward = runner_.forward();
  pass().Begin({.tokens = most_tokens()});
  pass().Add(
      pass().LinearOf({.matrices = {forward.ShapeOf(kBandFeatures, kChunkTokens)}}, nullptr));
  for (const model::MixtureSpec* mixture : model::BlocksOf<model::MixtureSpec>(spec_)) {
    const Weights* matrix = forward.ShapeOf(mixture->size, spec_.hidden_size);
    pass().Read({.matrices = {matrix, matrix}}, mixture->activation, /*gated=*/true);
    pass().EndBlock();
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

const model::StepInputs& Workbench::Begin(const Matrix& residual) {
  // The embedding does not run, so any tokens will do.
  const model::StepInputs& inputs = runner_.Begin(std::vector<int32_t>(residual.rows()));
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

void Workbench::RunLayer(int layer, const DeviceModules& weights, Matrix& residual) {
  Begin(residual);
  model::RecordLayer(spec_.layers[layer], {weights.modules, blocks_[layer]},
                     runner_.StateOf(model::StateLayerOf(spec_, layer)), pass());
  residual = Finish(pass().residual(), residual.rows(), residual.cols());
}

void Workbench::Record(BlockIndex index, const DeviceModules& weights) {
  const model::BlockModules& place = blocks_[index.layer][index.block];
  model::RecordBlock(spec_.layers[index.layer].blocks[index.block],
                     {std::span(weights.modules).subspan(place.first, place.count),
                      runner_.StateOf(model::StateLayerOf(spec_, index.layer))},
                     pass());
}

void Workbench::RunBlock(BlockIndex index, const DeviceModules& weights, Matrix& residual) {
  Begin(residual);
  Record(index, weights);
  residual = Finish(pass().residual(), residual.rows(), residual.cols());
}

Matrix Workbench::WriterInputs(BlockIndex index, const DeviceModules& weights,
                               const Matrix& residual) {
  Begin(residual);
  Record(index, weights);
  const model::Pass::Tap tap = pass().last_write_input();
  runner_.Run(tap.ops);
  const model::Projection& writer = weights.modules[blocks_[index.layer][index.block].writer];
  return Fetch(tap.values, residual.rows(), writer.matrices[0]->columns());
}

void Workbench::AddToResidual(const model::Projection& writer, const Matrix& input,
                              Matrix& residual) {
  Begin(residual);
  auto* uploaded = pass().Temporary<float>(input.cols());
  backend_->Upload(uploaded, input.data(), input.size() * sizeof(float));
  pass().Write(writer, uploaded);
  residual = Finish(pass().residual(), residual.rows(), residual.cols());
}

HostRoutes Workbench::Route(const model::MixtureSpec& mixture, const model::Projection& router,
                            const Matrix& residual) {
  Begin(residual);
  const Routes chosen = model::RecordRouter(mixture, router, pass());
  runner_.Run(pass().ops());
  const size_t count = residual.rows() * mixture.choices;
  HostRoutes routes{std::vector<int32_t>(count), std::vector<float>(count)};
  backend_->Download(routes.experts.data(), chosen.experts, count * sizeof(int32_t));
  backend_->Download(routes.weights.data(), chosen.weights, count * sizeof(float));
  return status().ok() ? routes : HostRoutes{};
}

Matrix Workbench::ExpertHidden(const model::MixtureSpec& mixture,
                               const model::Projection& gate_and_up, const Matrix& normed) {
  Begin(normed);
  const float* hidden = pass().Read(gate_and_up, mixture.activation, /*gated=*/true);
  return Finish(hidden, normed.rows(), gate_and_up.matrices[0]->rows());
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
