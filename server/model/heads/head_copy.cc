#include "server/model/heads/head_copy.h"

#include <array>
#include <utility>
#include <vector>

#include "base/status.h"
#include "kernels/quant/dither.h"

namespace bitsift::model {
namespace {

// A top-k sample rescores up to 736 rows on the CPU before it has a threshold.
constexpr int64_t kLeastCopiedRows = 4096;
// The copy adds at most this share to the weights.
constexpr double kMostCopyShare = 0.25;

absl::StatusOr<QuantMatrix> ReadHeadMatrix(const WeightSource& source, ThreadPool& pool) {
  const TensorPart part{source.head()};
  if (source.Quantizes(part.tensor)) {
    ASSIGN_OR_RETURN(CentredMatrix centred, source.ReadCentred(part, pool));
    return std::move(centred.matrix);
  }
  ASSIGN_OR_RETURN(std::vector<QuantMatrix> matrices, source.Read(std::array{part}, pool));
  return std::move(matrices[0]);
}

}  // namespace

int64_t HeadCopyBytes(const WeightSource& source) {
  const TensorSpec& head = source.head();
  const Codec codec = source.FormatOf(head).codec;
  if (codec == Codec::kInt4Plus4 || InfoOf(codec).bits < kLeastRescoredBits ||
      head.rows < kLeastCopiedRows || head.columns > kMaxRescoredColumns) {
    return 0;
  }
  int64_t weight_bytes = 0;
  for (const TensorSpec& spec : source.tensors()) weight_bytes += source.Summarize(spec).bytes;
  const int64_t bytes = QuantMatrix::BytesOf(kDitheredFormat, head.rows, head.columns);
  return bytes <= kMostCopyShare * weight_bytes ? bytes : 0;
}

absl::StatusOr<std::unique_ptr<Weights>> LoadHeadCopy(const WeightSource& source, Backend& backend,
                                                      int threads) {
  ThreadPool pool(threads);
  ASSIGN_OR_RETURN(QuantMatrix head, ReadHeadMatrix(source, pool));
  const QuantMatrix copy = DitheredCopy(std::move(head), pool);
  source.Release(source.head());
  return backend.Pack(copy);
}

}  // namespace bitsift::model
