#include "tests/bench/gpu_bench/specs.h"

#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "tests/kernels/device_data.h"

namespace bitsift::bench {
namespace {

template <typename T>
T Named(const std::string& name, const std::map<std::string, T>& choices) {
  const auto found = choices.find(name);
  if (found == choices.end()) throw std::runtime_error("there is no choice named " + name);
  return found->second;
}

}  // namespace

CudaOptions CudaOptionsFrom(const Json& options) {
  CudaOptions cuda;
  for (const Json& path : options.value("disable", Json::array())) {
    FastPaths& paths = cuda.gpu.fast_paths;
    *Named<bool*>(path, {{"dependent_launch", &paths.dependent_launch},
                         {"wgmma", &paths.wgmma},
                         {"graphs", &paths.graphs}}) = false;
  }
  cuda.gpu.activations = Named<GemmType>(
      options.value("activations", "f16"),
      {{"f16", GemmType::k16Bit}, {"int8", GemmType::kInt8}, {"fp8", GemmType::kFp8}});
  cuda.gpu.deterministic = options.value("deterministic", false);
  cuda.gpu.portable = options.value("portable", false);
  cuda.gpu.fast_paths.cublaslt = options.value("cublas", true);
  cuda.slice_bytes = options.value("slice_mb", cuda.slice_bytes >> 20) << 20;
  cuda.gpu.tune_seconds = options.value("tune_seconds", 0.0);
  if (options.contains("kernel")) {
    using gpu::GemmKernel;
    cuda.forced = {Named<GemmKernel>(options.at("kernel"), {{"smallbatch", GemmKernel::kSmallBatch},
                                                            {"tiled", GemmKernel::kTiled},
                                                            {"hopper", GemmKernel::kHopper},
                                                            {"cublas", GemmKernel::kCublas}}),
                   options.value("tile", 0), options.value("splits", 0)};
  }
  return cuda;
}

std::unique_ptr<Backend> OpenGpu(const Json& options) {
  return Require(CreateCudaBackend(0, CudaOptionsFrom(options)));
}

QuantFormat FormatFrom(const Json& name) {
  const std::string text = name;
  if (text == "q4_k") return {Codec::kInt4, 32, ScaleType::kTwoLevel, Shift::kOffset};
  if (text == "nvfp4") return {Codec::kFp4, 16, ScaleType::kE4m3};
  if (text == "block_fp8") return {Codec::kFp8, 128, ScaleType::kF32};
  if (!text.ends_with("_zero")) return Require(ParseFormat(text));
  QuantFormat format = Require(ParseFormat(text.substr(0, text.rfind('_'))));
  format.shift = Shift::kZeroPoint;
  Require(CheckFormat(format));
  return format;
}

LinearCase LinearCaseFrom(const Json& product) {
  const bool gated = product.value("gated", false);
  LinearCase spec{.tokens = product.at("tokens"),
                  .columns = product.at("columns"),
                  .norm = product.value("normed", false) ? NormKind::kRms : NormKind::kNone,
                  .activation = gated ? Activation::kSilu : Activation::kNone,
                  .gated = gated,
                  .accumulate = product.value("accumulate", false)};
  for (const Json& rows : product.at("rows"))
    spec.matrices.push_back({FormatFrom(product.at("format")), rows});
  return spec;
}

std::vector<RunCase> RunsFrom(const Json& runs) {
  std::vector<RunCase> all;
  for (const Json& run : runs)
    all.insert(all.end(), run.at(0).get<size_t>(), RunCase{run.at(1), run.at(2)});
  return all;
}

SamplingSettings SamplingFrom(const Json& sampling) {
  return {.temperature = sampling.value("temperature", 0.0F),
          .top_k = sampling.value("top_k", 0),
          .top_p = sampling.value("top_p", 1.0F)};
}

}  // namespace bitsift::bench
