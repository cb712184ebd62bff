#include <cstring>
#include <map>

#include "kernels/cuda/runtime/cublas_lt.h"
#include "kernels/cuda/runtime/graph.h"
#include "tests/bench/workload.h"
#include "tests/kernels/device_data.h"

namespace bitsift {
namespace {

// Random values, since tensor cores draw less power on zeros, and then run faster.
std::vector<uint16_t> RandomHalves(int64_t rows, int64_t columns) {
  const QuantMatrix matrix = QuantMatrix::Random({Codec::kBf16, 0}, rows, columns, 0.1F, 1);
  std::vector<uint16_t> halves(rows * columns);
  std::memcpy(halves.data(), matrix.codes(0).data(), matrix.bytes());
  return halves;
}

// Runs as a graph, as our own operations do, on the device that the back end has made current.
class CublasBaseline final : public Workload {
 public:
  CublasBaseline(Backend& gpu, const LinearCase& spec, int copies)
      : data_(gpu),
        product_{.tokens = spec.tokens,
                 .rows = TotalRows(spec),
                 .columns = spec.columns,
                 .type = gpu::CublasGemm::Type::kBf16,
                 .operands = data_.Put(RandomHalves(spec.tokens, spec.columns)),
                 .sums = data_.Put(std::vector<float>(spec.tokens * TotalRows(spec))),
                 .workspace = data_.Put(std::vector<std::byte>(gpu::CublasLt::kWorkspaceBytes))},
        cublas_(Require(gpu::CublasLt::Open())) {
    const std::vector<uint16_t> weights = RandomHalves(product_.rows, product_.columns);
    for (int i = 0; i < copies; ++i) weights_.push_back(data_.Put(weights));
    Require(gpu::CudaStatus(cudaStreamCreate(&queue_.stream), "creating a stream"));
    // The library sets itself up on its first use, which is best not captured.
    Multiply(0);
  }

  ~CublasBaseline() override { cudaStreamDestroy(queue_.stream); }

  void Run(int times) override {
    const auto work = [&] {
      for (int i = 0; i < times; ++i) Multiply(i);
    };
    if (!graphs_.contains(times)) Require(graphs_[times].Capture(queue_, work));
    if (!graphs_[times].Launch(queue_)) throw std::runtime_error("a graph could not be launched");
  }

  void Finish() override {
    Require(gpu::CudaStatus(cudaStreamSynchronize(queue_.stream), "running the baseline"));
  }

 private:
  void Multiply(int turn) {
    product_.weights = weights_[turn % weights_.size()];
    Require(cublas_->Multiply(queue_.stream, product_));
  }

  gpu::Queue queue_;
  std::map<int, gpu::Graph> graphs_;  // by their number of runs
  DeviceData data_;
  gpu::CublasGemm product_;
  std::unique_ptr<gpu::CublasLt> cublas_;
  std::vector<const uint16_t*> weights_;
};

}  // namespace

std::unique_ptr<Workload> MakeCublasBaseline(Backend& gpu, const LinearCase& spec, int copies) {
  return std::make_unique<CublasBaseline>(gpu, spec, copies);
}

}  // namespace bitsift
