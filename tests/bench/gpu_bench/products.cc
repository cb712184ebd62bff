#include "tests/bench/gpu_bench/products.h"

#include <algorithm>
#include <limits>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/gpu_backend.h"
#include "kernels/quant/scale_layout.h"
#include "tests/bench/gpu_bench/measure.h"
#include "tests/bench/gpu_bench/specs.h"
#include "tests/bench/rotation.h"

namespace bitsift::bench {
namespace {

using Copies = std::vector<std::unique_ptr<LinearProblem>>;

// A product of the first `tokens` inputs on a back end that does not own the data.
class BorrowedProduct final : public Workload {
 public:
  BorrowedProduct(Backend& gpu, const Copies& copies, int tokens)
      : gpu_(gpu), copies_(copies), op_(copies.front()->op()) {
    op_.tokens = tokens;
    Require(gpu.Reserve(std::array<Op, 1>{op_}));
  }

  int64_t width() const { return op_.output_width(); }

  void Run(int times) override {
    while (std::ssize(ops_) < times) {
      op_.weights = copies_[ops_.size() % copies_.size()]->op().weights;
      ops_.emplace_back(op_);
    }
    gpu_.Replay(std::span(ops_).first(times));
  }

  void Finish() override { Require(gpu_.Finish()); }

  // cuBLASLt sets itself up on its first use, which is best not captured.
  void WarmUp() { gpu_.Run(op_); }

  // Of the last tokens only, as copying a whole prompt's would take longer than timing it.
  std::vector<float> Output() {
    constexpr int kMostTokens = 256;
    const int64_t count = std::min(op_.tokens, kMostTokens) * width();
    float* const last = op_.output + op_.tokens * width() - count;
    std::vector<float> values(count, op_.accumulate ? 0 : std::numeric_limits<float>::quiet_NaN());
    gpu_.Upload(last, values.data(), count * sizeof(float));
    Run(1);
    Finish();
    gpu_.Download(values.data(), last, count * sizeof(float));
    Finish();
    return values;
  }

 private:
  Backend& gpu_;
  const Copies& copies_;
  LinearOp op_;
  std::vector<Op> ops_;  // kept, so that making the list is not timed
};

}  // namespace

Json Products::Measure(const Json& spec) {
  return MeasureWith(spec, CudaOptionsFrom(spec.at("gpu")));
}

Json Products::Sweep(const Json& spec) {
  CudaOptions options = CudaOptionsFrom(spec.at("gpu"));
  const LinearCase product = LinearCaseFrom(spec.at("product"));
  gpu::Queue queue{.options = options.gpu,
                   .uses = AsGpu(*Require(CreateCudaBackend(0, options)))->fast_paths()};
  cudaDeviceGetAttribute(&queue.multiprocessors, cudaDevAttrMultiProcessorCount, 0);
  Json result;
  for (const gpu::KernelChoice& choice :
       gpu::Candidates(queue, {PackedFormat(product.matrices.at(0).format), TotalRows(product),
                               product.columns, spec.at("tokens")})) {
    options.forced = choice;
    // Opening cuBLASLt takes longer than timing a fused kernel.
    options.gpu.fast_paths.cublaslt = choice.kernel == gpu::GemmKernel::kCublas;
    Json measured = MeasureWith(spec, options);
    measured["name"] = NameOf(choice);
    if (measured.contains("error"))
      result["error"] = NameOf(choice) + ": " + measured["error"].get<std::string>();
    result["candidates"].push_back(std::move(measured));
  }
  return result;
}

Json Products::MeasureWith(const Json& spec, const CudaOptions& options) {
  const LinearCase largest = LinearCaseFrom(spec.at("product"));
  const int tokens = spec.at("tokens");
  if (tokens > largest.tokens) throw std::runtime_error("the product has too few inputs");
  const double seconds = spec.at("seconds");
  const int64_t rows = TotalRows(largest);
  const Work work{QuantMatrix::BytesOf(largest.matrices.at(0).format, rows, largest.columns),
                  2.0 * tokens * rows * largest.columns};
  const int copies = seconds == 0 ? 1 : CopiesToRotate(work.bytes, 0);

  const std::string activations = spec.at("gpu").value("activations", "f16");
  const Data& data = data_.Get({spec.at("product"), copies, activations}, [&] {
    auto made = std::make_unique<Data>();
    made->packer = OpenGpu({{"activations", activations}, {"cublas", false}});
    made->portable = OpenGpu({{"portable", true}, {"cublas", false}, {"disable", {"graphs"}}});
    for (LinearCase copy = largest; std::ssize(made->copies) < copies; copy.tokens = 1)
      made->copies.push_back(std::make_unique<LinearProblem>(*made->packer, copy));
    return made;
  });
  const auto gpu = Require(CreateCudaBackend(0, options));
  BorrowedProduct product(*gpu, data.copies, tokens);
  if (seconds > 0) product.WarmUp();
  Json result = Time(product, work, CopiesToRotate(work.bytes, work.flops), seconds);
  if (!spec.contains("most_error")) return result;

  const std::vector<float>& expected = expected_.Get({spec.at("product"), tokens}, [&] {
    return std::make_unique<std::vector<float>>(
        BorrowedProduct(*data.portable, data.copies, tokens).Output());
  });
  const double worst = std::ranges::max(RowErrors(product.Output(), expected, product.width()));
  result["worst_error"] = worst;
  if (worst > spec.at("most_error")) result["error"] = "it differs from the portable kernels";
  return result;
}

}  // namespace bitsift::bench
