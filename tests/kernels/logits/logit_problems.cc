#include "tests/kernels/logits/logit_problems.h"

#include <array>

#include "kernels/quant/dither.h"
#include "tests/kernels/problems.h"

namespace bitsift {

ShortlistProblem::ShortlistProblem(Backend& backend, const SampleCase& spec) : data_(backend) {
  const int count = spec.settings.top_k;
  op_ = {spec.rows, spec.vocabulary, data_.Put(LogitsOf(spec)), count,
         data_.Put(std::vector<int32_t>(int64_t{spec.rows} * count, -1))};
  Require(backend.Reserve(std::array<Op, 1>{op_}));
}

LogprobsProblem::LogprobsProblem(Backend& backend, const SampleCase& spec) : data_(backend) {
  const int count = spec.settings.top_k;
  std::vector<int32_t> ids(int64_t{spec.rows} * count);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = RandomBits(8, i) % spec.vocabulary;
  op_ = {spec.rows, spec.vocabulary, data_.Put(LogitsOf(spec)),
         count,     data_.Put(ids),  data_.Put(std::vector<TokenLogprob>(ids.size()))};
  Require(backend.Reserve(std::array<Op, 1>{op_}));
}

RescoreProblem::RescoreProblem(Backend& backend, const RescoreCase& spec) : data_(backend) {
  QuantMatrix matrix = QuantMatrix::Random(spec.format, spec.rows, spec.columns, 0.05F, 1);
  matrix_ = Require(backend.Pack(matrix));
  if (spec.format.codec != Codec::kInt4Plus4) {
    ThreadPool pool(1);
    copy_ = Require(backend.Pack(DitheredCopy(std::move(matrix), pool)));
  }
  op_ = {.linear = {.tokens = spec.tokens,
                    .input = data_.Put(RandomFloats(spec.tokens * spec.columns, 2)),
                    .weights = {matrix_.get()},
                    .output = data_.Put(std::vector<float>(spec.tokens * spec.rows))},
         .requests =
             data_.Put(std::vector(spec.tokens, SampleRequest{.settings = {.top_k = spec.top_k}})),
         .scratch = data_.Put(std::vector<float>(int64_t{spec.tokens} * kRescoreScratch)),
         .rows_read = data_.Put(std::vector{0U}),
         .copy = copy_.get()};
  Require(backend.Reserve(std::array<Op, 2>{op_.Scan(), op_}));
}

}  // namespace bitsift
