#include "server/quantize/run/workbench.h"

#include <numeric>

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

absl::StatusOr<std::unique_ptr<Workbench>> Workbench::Create(std::unique_ptr<Backend> backend,
                                                             const ModelConfig& config, int window,
                                                             ThreadPool& pool) {
  std::unique_ptr<Workbench> bench(new Workbench(std::move(backend), config, pool));
  Backend& device = *bench->backend_;
  const ModelOptions options{.threads = pool.threads(),
                             .max_batch = 1,
                             .step_tokens = std::max<int>(window, kBandFeatures)};
  const MemoryPlan& plan = bench->plan_ =
      PlanSteps(config, options, window, device.device().shares_host_memory);
  const int64_t rows = std::max(kBandFeatures, int64_t{2} * config.experts.size);
  RETURN_IF_ERROR(ReserveScratch(device, config, plan, rows, kChunkTokens).status());

  // One expert may run as an MLP.
  MemoryPlan roomy = plan;
  roomy.projected =
      std::max<int64_t>(plan.projected, sizeof(float) * plan.limits.tokens * config.experts.size);
  ASSIGN_OR_RETURN(bench->pass_, LayerPass::Create(device, config, roomy, options));
  std::vector<int32_t> numbers(window);
  ASSIGN_OR_RETURN(bench->zeros_, CopyToDevice(device, numbers));
  std::iota(numbers.begin(), numbers.end(), 0);
  ASSIGN_OR_RETURN(bench->counting_, CopyToDevice(device, numbers));
  ASSIGN_OR_RETURN(bench->run_starts_, device.Allocate(sizeof(run_)));
  ASSIGN_OR_RETURN(bench->cache_, device.Allocate(CeilDiv(window, kPageTokens) *
                                                  device.KvPageBytes(plan.attention)));
  ASSIGN_OR_RETURN(bench->mixed_, device.Allocate(plan.mixed));
  ASSIGN_OR_RETURN(bench->logits_, device.Allocate(plan.logits));
  return bench;
}

absl::StatusOr<DeviceModules> Workbench::Upload(std::span<const HostModule> modules) {
  DeviceModules device;
  absl::Status status;
  for (const HostModule& module : modules)
    device.modules.push_back(AssembleModule(config_, module, Uploader{*backend_, device, status}));
  RETURN_IF_ERROR(status);
  return device;
}

StepInputs Workbench::Start(const Matrix& residual) {
  const int tokens = static_cast<int>(residual.rows());
  run_ = {0, tokens};
  backend_->Upload(run_starts_.get(), run_.data(), sizeof(run_));
  backend_->Upload(pass_->residual(), residual.data(), residual.size() * sizeof(float));
  return {.batch = {.tokens = tokens,
                    .sequences = 1,
                    .longest_run = tokens,
                    .longest_context = tokens,
                    .positions = As<int32_t>(counting_),
                    .token_sequences = As<int32_t>(zeros_),
                    .run_starts = As<int32_t>(run_starts_),
                    .page_starts = As<int32_t>(zeros_),
                    .pages = As<int32_t>(counting_)},
          .group_page_starts = As<int32_t>(zeros_)};
}

Matrix Workbench::Fetch(const float* from, int64_t rows, int64_t columns) {
  Matrix values(rows, columns);
  backend_->Download(values.data(), from, values.size() * sizeof(float));
  if (!status().ok()) values.setZero();
  return values;
}

void Workbench::RunLayer(int layer, const DeviceModules& weights, Matrix& residual) {
  const StepInputs inputs = Start(residual);
  const LayerWeights assembled = AssembleLayer(weights.modules);
  pass_->Attend(layer, assembled, {cache_.get(), plan_.attention.kv_type}, inputs);
  pass_->Finish(assembled, inputs);
  residual = Fetch(pass_->residual(), residual.rows(), residual.cols());
}

Matrix Workbench::Attend(int layer, const DeviceModules& weights, const Matrix& residual) {
  pass_->Attend(layer, AssembleLayer(weights.modules), {cache_.get(), plan_.attention.kv_type},
                Start(residual));
  return Fetch(pass_->attended(), residual.rows(), config_.query_width());
}

Matrix Workbench::Expand(const Projection& mlp_input, const Matrix& residual) {
  pass_->Expand(mlp_input, Start(residual));
  return Fetch(pass_->projected(), residual.rows(), mlp_input.matrices[0]->rows());
}

void Workbench::AddToResidual(const Projection& projection, const Matrix& input, Matrix& residual) {
  float* staged = input.cols() == config_.query_width() ? pass_->attended() : pass_->projected();
  backend_->Upload(staged, input.data(), input.size() * sizeof(float));
  pass_->AddToResidual(projection, staged, Start(residual));
  residual = Fetch(pass_->residual(), residual.rows(), residual.cols());
}

HostRoutes Workbench::Route(const Projection& router, const Matrix& residual) {
  pass_->Route(router, Start(residual));
  const size_t count = residual.rows() * config_.experts.choices;
  HostRoutes routes{std::vector<int32_t>(count), std::vector<float>(count)};
  backend_->Download(routes.experts.data(), pass_->routes().experts, count * sizeof(int32_t));
  backend_->Download(routes.weights.data(), pass_->routes().weights, count * sizeof(float));
  return status().ok() ? routes : HostRoutes{};
}

void Workbench::RunExperts(const DeviceModules& weights, Matrix& residual) {
  pass_->RunExperts(AssembleLayer(weights.modules), Start(residual));
  residual = Fetch(pass_->residual(), residual.rows(), residual.cols());
}

Matrix Workbench::Logits(const DeviceModules& ends, const Matrix& residual) {
  const Projection& mixer = ends.modules[slot::kHeadMixer];
  const Projection& head = ends.modules[slot::kHead];
  Matrix logits(residual.rows(), config_.vocabulary);
  Start(residual);
  for (int64_t first = 0; first < residual.rows(); first += plan_.logit_rows) {
    const int rows = std::min<int>(plan_.logit_rows, residual.rows() - first);
    const float* input = pass_->residual() + first * residual.cols();
    if (config_.head_mixer) {
      backend_->Run(LinearOp{.tokens = rows,
                             .input = std::exchange(input, As<float>(mixed_)),
                             .norm = mixer.norm,
                             .weights = mixer.matrices,
                             .bias = mixer.bias,
                             .output = As<float>(mixed_)});
    }
    backend_->Run(LinearOp{
        .tokens = rows,
        .input = input,
        .norm = head.norm,
        .weights = ends.modules[config_.tied_head ? slot::kEmbedding : slot::kHead].matrices,
        .output = As<float>(logits_),
        .scale = 1 / config_.logit_divisor});
    if (config_.logit_cap > 0)
      backend_->Run(SoftCapOp{rows * logits.cols(), As<float>(logits_), config_.logit_cap});
    logits.middleRows(first, rows) = Fetch(As<float>(logits_), rows, logits.cols());
  }
  return logits;
}

}  // namespace bitsift::quantizer
