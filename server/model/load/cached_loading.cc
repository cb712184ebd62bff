#include "server/model/load/cached_loading.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/system/mapped_file.h"
#include "server/model/load/weight_source.h"
#include "server/weight_cache/weight_cache.h"

namespace bitsift::model {
namespace {

std::string DescribeRounding(const WeightOptions& options) {
  // A new option stops this from compiling: if it changes a matrix, it belongs in the result.
  // Random weights are never cached, and the vocabulary shows in a matrix's rows.
  const auto& [layers, head, random, seed, vocabulary, cache] = options;
  std::vector<std::string> parts;
  if (layers) parts.push_back(FormatName(*layers));
  if (head) parts.push_back("head " + FormatName(*head));
  if (seed) parts.push_back(absl::StrCat("seed ", *seed));
  return absl::StrJoin(parts, ", ");
}

absl::Status QuantizeAll(const WeightSource& source, ThreadPool& pool, const Progress& progress) {
  std::vector<StackLayout> stacks;
  int64_t total = 0;
  const auto collect = [&](std::span<const TensorPart> parts) -> const Weights* {
    const TensorSpec& spec = parts[0].tensor;
    if (!source.Quantizes(spec) || source.Borrows(spec)) return nullptr;
    stacks.emplace_back(parts.begin(), parts.end());
    for (const TensorPart& part : parts) total += part.rows * part.tensor.columns;
    return nullptr;
  };
  AssembleWeights(source.model(), {collect, [](auto /*vectors*/) { return nullptr; }});
  int64_t done = 0;
  for (const StackLayout& parts : stacks) {
    RETURN_IF_ERROR(parts[0].tensor.role == TensorRole::kVocabularyMatrix
                        ? source.ReadCentred(parts[0], pool).status()
                        : source.Read(parts, pool).status());
    for (const TensorPart& part : parts) {
      source.Release(part.tensor);
      done += part.rows * part.tensor.columns;
    }
    if (progress) progress("Quantizing", done, total);
  }
  return absl::OkStatus();
}

absl::Status QuantizeWithMtpHead(const std::filesystem::path& model, const WeightOptions& options,
                                 int threads, const Progress& progress) {
  ASSIGN_OR_RETURN(const WeightSource source, WeightSource::Open(model, options));
  ThreadPool pool(threads);
  RETURN_IF_ERROR(QuantizeAll(source, pool, progress));
  // As in a load, the model does without an MTP head that is absent or faulty.
  if (const auto head = source.OpenMtpHead(); head.ok())
    QuantizeAll(*head, pool, progress).IgnoreError();
  return absl::OkStatus();
}

}  // namespace

weight_cache::Entry* OpenCacheEntry(const std::filesystem::path& model,
                                    const WeightOptions& options) {
  return options.cache != nullptr ? &options.cache->Open(model, DescribeRounding(options))
                                  : nullptr;
}

absl::Status QuantizeAhead(const std::filesystem::path& model, const WeightOptions& options,
                           int threads, const Progress& progress) {
  const FileChangeWatch watch;
  absl::Status status = QuantizeWithMtpHead(model, options, threads, progress);
  RETURN_IF_ERROR(watch.Check());
  return status;
}

}  // namespace bitsift::model
