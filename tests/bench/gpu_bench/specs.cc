#include "tests/bench/gpu_bench/specs.h"

#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "kernels/cuda/runtime/cuda_backend.h"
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

std::unique_ptr<Backend> OpenGpu(const Json& options) {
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
  cuda.overrides.splits = options.value("splits", 0);
  if (const std::string tile = options.value("tile", ""); tile == "cublas") {
    cuda.overrides.least_cublas_tokens = 1;
  } else if (!tile.empty()) {
    cuda.overrides.tile = Named<GemmTile>(tile, {{"smallbatch8", GemmTile::kSmallBatch8},
                                                 {"smallbatch16", GemmTile::kSmallBatch16},
                                                 {"tiled32", GemmTile::kTiled32},
                                                 {"tiled64", GemmTile::kTiled64},
                                                 {"hopper64", GemmTile::kHopper64},
                                                 {"hopper128", GemmTile::kHopper128}});
  }
  return Require(CreateCudaBackend(0, cuda));
}

QuantFormat FormatFrom(const Json& name) {
  const std::string text = name;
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
