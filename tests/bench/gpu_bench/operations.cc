#include <cmath>

#include "tests/bench/dequantize_problem.h"
#include "tests/bench/gpu_bench/kinds.h"
#include "tests/bench/gpu_bench/measure.h"
#include "tests/bench/gpu_bench/specs.h"
#include "tests/bench/rotation.h"

namespace bitsift::bench {
namespace {

int CopiesFor(const Json& spec, const Work& work) {
  return spec.at("seconds") == 0 ? 1 : CopiesToRotate(work.bytes, work.flops);
}

template <typename Problem>
Json TimeRotation(Backend& gpu, const auto& problem, const Work& work, const Json& spec) {
  const int copies = CopiesFor(spec, work);
  Rotation<Problem> rotation(gpu, problem, copies);
  return Time(rotation, work, copies, spec.at("seconds"));
}

}  // namespace

Json MeasureCublas(const Json& spec) {
  const auto gpu = OpenGpu(spec.at("gpu"));
  const LinearCase product = LinearCaseFrom(spec.at("product"));
  const int64_t weights = TotalRows(product) * product.columns;
  const Work work{2 * weights, 2.0 * product.tokens * weights};
  const int copies = CopiesFor(spec, work);
  return Time(*MakeCublasBaseline(*gpu, product, copies), work, copies, spec.at("seconds"));
}

Json MeasureAttention(const Json& spec) {
  const auto gpu = OpenGpu(spec.at("gpu"));
  const AttentionCase problem{
      .shape = {spec.at("heads"), spec.at("kv_heads"), spec.at("head_size")},
      .runs = RunsFrom(spec.at("runs")),
      .empty_cache = spec.at("seconds") == 0};
  double scores = 0;
  for (const RunCase& run : problem.runs)
    scores += run.length * (run.position + (run.length + 1) / 2.0);
  const Work work{PagesOf(problem.runs) * gpu->KvPageBytes(problem.shape),
                  4 * scores * problem.shape.heads * problem.shape.head_size};
  return TimeRotation<AttentionProblem>(*gpu, problem, work, spec);
}

Json MeasureExperts(const Json& spec) {
  const auto gpu = OpenGpu(spec.at("gpu"));
  const ExpertsCase problem{.format = FormatFrom(spec.at("format")),
                            .tokens = spec.at("tokens"),
                            .experts = spec.at("experts"),
                            .choices = spec.at("choices"),
                            .width = spec.at("width"),
                            .size = spec.at("size")};
  // Routes are random, so this many experts are visited on average.
  const double visited =
      problem.experts * (1 - std::pow(1 - 1.0 * problem.choices / problem.experts, problem.tokens));
  const int64_t expert = 3 * QuantMatrix::BytesOf(problem.format, problem.size, problem.width);
  const Work work{static_cast<int64_t>(visited * expert),
                  6.0 * problem.tokens * problem.choices * problem.size * problem.width};
  return TimeRotation<ExpertsProblem>(*gpu, problem, work, spec);
}

Json MeasureSample(const Json& spec) {
  const auto gpu = OpenGpu(spec.at("gpu"));
  const SampleCase problem{.rows = spec.at("rows"),
                           .vocabulary = spec.at("vocabulary"),
                           .settings = SamplingFrom(spec.at("sampling"))};
  const Work work{int64_t{sizeof(float)} * problem.rows * problem.vocabulary};
  return TimeRotation<SampleProblem>(*gpu, problem, work, spec);
}

Json MeasureDequantize(const Json& spec) {
  const auto gpu = OpenGpu(spec.at("gpu"));
  const int64_t side = spec.at("side");
  return TimeRotation<DequantizeProblem>(*gpu, side, {DequantizeProblem::BytesMoved(side)}, spec);
}

}  // namespace bitsift::bench
