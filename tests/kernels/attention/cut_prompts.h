// For tests of batch invariance: a problem's prompt, run in chunks.
#pragma once

#include <algorithm>
#include <vector>

#include "tests/kernels/attention/latent_problem.h"
#include "tests/kernels/problems.h"

namespace bitsift {

inline void SkipTokens(int64_t tokens, AttentionOp& op) {
  op.qkv += tokens * op.row_width();
  op.output += tokens * op.shape.heads * op.shape.head_size;
}

inline void SkipTokens(int64_t tokens, LatentAttentionOp& op) {
  const LatentShape& shape = op.shape;
  op.queries += tokens * shape.heads * (shape.key_size + shape.rope_size);
  op.latents += tokens * (shape.latent_size + shape.rope_size);
  op.output += tokens * shape.heads * shape.value_size;
}

// The case has one run.
template <typename Problem, typename Case>
std::vector<float> SolveInChunks(Backend& backend, const Case& spec, int chunk) {
  const Problem problem(backend, spec);
  const RunCase run = spec.runs.at(0);
  DeviceData data(backend);
  for (int done = 0; done < run.length; done += chunk) {
    auto op = problem.op();
    op.batch = data.PutBatch({{run.position + done, std::min(chunk, run.length - done)}},
                             ShuffledTables(spec.runs));
    SkipTokens(done, op);
    backend.Run(op);
  }
  return problem.Output();
}

}  // namespace bitsift
