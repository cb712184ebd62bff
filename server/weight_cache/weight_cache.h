// Keeps on disk the matrices that a load has quantized, so that the next load only reads them.
// Whatever goes wrong with the cache, a load gets the same matrices, and only takes longer.
#pragma once

#include <cstdint>
#include <filesystem>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/weight_cache/entry_file.h"
#include "server/weight_cache/folder.h"

namespace bitsift::weight_cache {

struct Options {
  std::filesystem::path folder;
  int64_t max_bytes = 0;
};

// What became of one model's matrices.
struct Outcome {
  int64_t read_bytes = 0;
  int64_t quantized_bytes = 0;
  absl::Status reading;  // why a current entry could not be used in full
  absl::Status keeping;  // why what was quantized is not kept
};

// One model's entry, during a load. For one thread at a time.
class Entry {
 public:
  Entry(Options options, const std::filesystem::path& model, std::string rounding);

  // Announces more matrices, so that nothing is evicted for an entry that will not fit.
  void Expect(int64_t bytes) { expected_bytes_ += bytes; }

  // The matrix from the cache, or else from `quantize`, whose failure is the only one.
  absl::StatusOr<QuantMatrix> Get(const MatrixKey& key,
                                  absl::FunctionRef<absl::StatusOr<QuantMatrix>()> quantize,
                                  ThreadPool& pool);

  // As WeightCache::Commit.
  absl::StatusOr<Outcome> Commit();

 private:
  absl::Status Keep(const MatrixKey& key, const QuantMatrix& matrix, ThreadPool& pool);
  absl::Status Publish();

  const Options options_;
  Label label_;
  std::optional<EntryReader> reader_;
  std::vector<MatrixKey> read_;
  std::unique_ptr<PartialEntry> partial_;  // from the first matrix that was not cached
  std::optional<EntryWriter> writer_;      // of `partial_`
  int64_t expected_bytes_ = 0;
  int64_t reserved_bytes_ = 0;
  Outcome outcome_;
};

// The entries of one load. It keeps nothing that was not committed.
class WeightCache {
 public:
  explicit WeightCache(Options options) : options_(std::move(options)) {}

  // To be called before the model's weight files are opened. `rounding` names every setting that
  // changes a matrix and is not in its key. The entry lives as long as this object.
  Entry& Open(const std::filesystem::path& model, std::string rounding) {
    return entries_.emplace_back(options_, model, std::move(rounding));
  }

  // For the end of a load that succeeded: keeps what was quantized. ABORTED if a model's files have
  // changed since Open, and the load may have mixed cached matrices with those of the new files.
  absl::StatusOr<std::vector<Outcome>> Commit();

 private:
  const Options options_;
  std::list<Entry> entries_;
};

}  // namespace bitsift::weight_cache
