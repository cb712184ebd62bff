#include "kernels/cuda/runtime/cublas_lt.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <array>
#include <bit>
#include <map>

#include "base/status.h"

namespace bitsift::gpu {
namespace {

constexpr char kLibraryName[] = "libcublasLt.so.13";

// A member that calls the library's function of the same name.
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is the name being declared
#define BITSIFT_IMPORT(name) decltype(&::name) name = Find<decltype(::name)>(#name)

class Functions {
 private:
  template <typename Function>
  Function* Find(const char* name) {
    void* address = dlsym(library_, name);
    if (address == nullptr) missing_ = name;
    return reinterpret_cast<Function*>(address);
  }

  void* library_;
  const char* missing_ = nullptr;

 public:
  explicit Functions(void* library) : library_(library) {}

  // The name of a function that the library lacks, or null.
  const char* missing() const { return missing_; }

  BITSIFT_IMPORT(cublasLtCreate);
  BITSIFT_IMPORT(cublasLtDestroy);
  BITSIFT_IMPORT(cublasLtMatmul);
  BITSIFT_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  BITSIFT_IMPORT(cublasLtMatmulDescCreate);
  BITSIFT_IMPORT(cublasLtMatmulDescDestroy);
  BITSIFT_IMPORT(cublasLtMatmulDescSetAttribute);
  BITSIFT_IMPORT(cublasLtMatmulPreferenceCreate);
  BITSIFT_IMPORT(cublasLtMatmulPreferenceDestroy);
  BITSIFT_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  BITSIFT_IMPORT(cublasLtMatrixLayoutCreate);
  BITSIFT_IMPORT(cublasLtMatrixLayoutDestroy);
};

#undef BITSIFT_IMPORT

absl::Status Check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("cuBLASLt failed with status %d while %s", static_cast<int>(status), doing));
}

// The library is column-major, so it sees every array transposed, and computes
// transpose(weights) * operands: the layout that all of its tensor-core kernels take.
class OpenedCublasLt final : public CublasLt {
 public:
  explicit OpenedCublasLt(const Functions& functions) : lt_(functions) {}
  OpenedCublasLt(const OpenedCublasLt&) = delete;
  OpenedCublasLt& operator=(const OpenedCublasLt&) = delete;

  ~OpenedCublasLt() override {
    if (preference_ != nullptr) lt_.cublasLtMatmulPreferenceDestroy(preference_);
    for (cublasLtMatmulDesc_t operation : {in_floats_, in_integers_}) {
      if (operation != nullptr) lt_.cublasLtMatmulDescDestroy(operation);
    }
    if (handle_ != nullptr) lt_.cublasLtDestroy(handle_);
  }

  absl::Status Start() {
    const uint64_t workspace_bytes = kWorkspaceBytes;
    RETURN_IF_ERROR(Check(lt_.cublasLtCreate(&handle_), "starting"));
    RETURN_IF_ERROR(CreateOperation(CUBLAS_COMPUTE_32F, CUDA_R_32F, in_floats_));
    RETURN_IF_ERROR(CreateOperation(CUBLAS_COMPUTE_32I, CUDA_R_32I, in_integers_));
    RETURN_IF_ERROR(Check(lt_.cublasLtMatmulPreferenceCreate(&preference_), "starting"));
    return Check(lt_.cublasLtMatmulPreferenceSetAttribute(preference_,
                                                          CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                          &workspace_bytes, sizeof workspace_bytes),
                 "starting");
  }

  bool CanMultiply(const CublasGemm& gemm) override { return PlanFor(gemm).ok(); }

  absl::Status Multiply(cudaStream_t stream, const CublasGemm& gemm) override {
    ASSIGN_OR_RETURN(const Plan* plan, PlanFor(gemm));
    // Of the sums' type.
    const int32_t one = InIntegers(gemm) ? 1 : std::bit_cast<int32_t>(1.0F);
    const int32_t zero = 0;
    return Check(lt_.cublasLtMatmul(handle_, OperationOf(gemm), &one, gemm.weights,
                                    plan->weights.get(), gemm.operands, plan->operands.get(), &zero,
                                    gemm.sums, plan->sums.get(), gemm.sums, plan->sums.get(),
                                    &plan->algorithm, gemm.workspace, kWorkspaceBytes, stream),
                 "multiplying");
  }

 private:
  using Layout =
      std::unique_ptr<cublasLtMatrixLayoutOpaque_t, decltype(&::cublasLtMatrixLayoutDestroy)>;

  struct Plan {
    Layout weights;
    Layout operands;
    Layout sums;
    cublasLtMatmulAlgo_t algorithm;
  };

  // Every layer of a step has the same few shapes, but the next step may have other tokens.
  static constexpr size_t kMostPlans = 1024;

  static bool InIntegers(const CublasGemm& gemm) { return gemm.type == CublasGemm::Type::kInt8; }

  cublasLtMatmulDesc_t OperationOf(const CublasGemm& gemm) const {
    return InIntegers(gemm) ? in_integers_ : in_floats_;
  }

  // FP8's fast accumulation is off by default, so its sums are promoted to float32.
  absl::Status CreateOperation(cublasComputeType_t compute, cudaDataType scale,
                               cublasLtMatmulDesc_t& operation) const {
    const int32_t transpose = CUBLAS_OP_T;
    RETURN_IF_ERROR(Check(lt_.cublasLtMatmulDescCreate(&operation, compute, scale), "starting"));
    return Check(lt_.cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA,
                                                    &transpose, sizeof transpose),
                 "starting");
  }

  absl::StatusOr<const Plan*> PlanFor(const CublasGemm& gemm) {
    const Shape shape = {gemm.tokens, gemm.rows, gemm.columns, static_cast<int64_t>(gemm.type)};
    if (const auto known = plans_.find(shape); known != plans_.end()) return &known->second;
    constexpr std::array kTypes = {CUDA_R_16F, CUDA_R_16BF, CUDA_R_8I, CUDA_R_8F_E4M3};
    const cudaDataType type = kTypes[static_cast<size_t>(gemm.type)];
    ASSIGN_OR_RETURN(Layout weights, Describe(type, gemm.columns, gemm.rows));
    ASSIGN_OR_RETURN(Layout operands, Describe(type, gemm.columns, gemm.tokens));
    ASSIGN_OR_RETURN(Layout sums,
                     Describe(InIntegers(gemm) ? CUDA_R_32I : CUDA_R_32F, gemm.rows, gemm.tokens));
    cublasLtMatmulHeuristicResult_t choice{};
    int choices = 0;
    RETURN_IF_ERROR(Check(lt_.cublasLtMatmulAlgoGetHeuristic(
                              handle_, OperationOf(gemm), weights.get(), operands.get(), sums.get(),
                              sums.get(), preference_, 1, &choice, &choices),
                          "choosing a kernel"));
    if (choices == 0) return Check(CUBLAS_STATUS_NOT_SUPPORTED, "choosing a kernel");
    if (plans_.size() == kMostPlans) plans_.clear();
    Plan plan{std::move(weights), std::move(operands), std::move(sums), choice.algo};
    return &plans_.emplace(shape, std::move(plan)).first->second;
  }

  absl::StatusOr<Layout> Describe(cudaDataType type, int64_t inner, int64_t outer) const {
    cublasLtMatrixLayout_t layout = nullptr;
    RETURN_IF_ERROR(Check(lt_.cublasLtMatrixLayoutCreate(&layout, type, inner, outer, inner),
                          "describing a matrix"));
    return Layout(layout, lt_.cublasLtMatrixLayoutDestroy);
  }

  using Shape = std::array<int64_t, 4>;

  Functions lt_;
  std::map<Shape, Plan> plans_;
  cublasLtHandle_t handle_ = nullptr;
  cublasLtMatmulDesc_t in_floats_ = nullptr;
  cublasLtMatmulDesc_t in_integers_ = nullptr;
  cublasLtMatmulPreference_t preference_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CublasLt>> CublasLt::Open() {
  // Never closed: the library has registered its kernels with the driver.
  void* library = dlopen(kLibraryName, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return absl::NotFoundError(dlerror());
  const Functions functions(library);
  if (functions.missing() != nullptr) {
    return absl::NotFoundError(absl::StrFormat("%s has no %s", kLibraryName, functions.missing()));
  }
  auto opened = std::make_unique<OpenedCublasLt>(functions);
  RETURN_IF_ERROR(opened->Start());
  return opened;
}

}  // namespace bitsift::gpu
