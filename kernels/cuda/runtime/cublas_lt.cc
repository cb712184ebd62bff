#include "kernels/cuda/runtime/cublas_lt.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <array>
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
    if (operation_ != nullptr) lt_.cublasLtMatmulDescDestroy(operation_);
    if (handle_ != nullptr) lt_.cublasLtDestroy(handle_);
  }

  absl::Status Start() {
    const int32_t transpose = CUBLAS_OP_T;
    const uint64_t workspace_bytes = kWorkspaceBytes;
    RETURN_IF_ERROR(Check(lt_.cublasLtCreate(&handle_), "starting"));
    RETURN_IF_ERROR(Check(lt_.cublasLtMatmulDescCreate(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F),
                          "starting"));
    RETURN_IF_ERROR(
        Check(lt_.cublasLtMatmulDescSetAttribute(operation_, CUBLASLT_MATMUL_DESC_TRANSA,
                                                 &transpose, sizeof transpose),
              "starting"));
    RETURN_IF_ERROR(Check(lt_.cublasLtMatmulPreferenceCreate(&preference_), "starting"));
    return Check(lt_.cublasLtMatmulPreferenceSetAttribute(preference_,
                                                          CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                          &workspace_bytes, sizeof workspace_bytes),
                 "starting");
  }

  bool CanMultiply(const CublasGemm& gemm) override { return PlanFor(gemm).ok(); }

  absl::Status Multiply(cudaStream_t stream, const CublasGemm& gemm) override {
    ASSIGN_OR_RETURN(const Plan* plan, PlanFor(gemm));
    const float one = 1;
    const float zero = 0;
    return Check(lt_.cublasLtMatmul(handle_, operation_, &one, gemm.weights, plan->weights.get(),
                                    gemm.operands, plan->operands.get(), &zero, gemm.sums,
                                    plan->sums.get(), gemm.sums, plan->sums.get(), &plan->algorithm,
                                    gemm.workspace, kWorkspaceBytes, stream),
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

  absl::StatusOr<const Plan*> PlanFor(const CublasGemm& gemm) {
    const Shape shape = {gemm.tokens, gemm.rows, gemm.columns, gemm.bf16 ? 1 : 0};
    if (const auto known = plans_.find(shape); known != plans_.end()) return &known->second;
    const cudaDataType type = gemm.bf16 ? CUDA_R_16BF : CUDA_R_16F;
    ASSIGN_OR_RETURN(Layout weights, Describe(type, gemm.columns, gemm.rows));
    ASSIGN_OR_RETURN(Layout operands, Describe(type, gemm.columns, gemm.tokens));
    ASSIGN_OR_RETURN(Layout sums, Describe(CUDA_R_32F, gemm.rows, gemm.tokens));
    cublasLtMatmulHeuristicResult_t choice{};
    int choices = 0;
    RETURN_IF_ERROR(Check(lt_.cublasLtMatmulAlgoGetHeuristic(handle_, operation_, weights.get(),
                                                             operands.get(), sums.get(), sums.get(),
                                                             preference_, 1, &choice, &choices),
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
  cublasLtMatmulDesc_t operation_ = nullptr;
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
