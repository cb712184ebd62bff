#include "server/weight_cache/weight_cache.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "server/weight_cache/fingerprint.h"

namespace bitsift::weight_cache {

Entry::Entry(Options options, const std::filesystem::path& model, std::string rounding)
    : options_(std::move(options)),
      label_{.model = CanonicalModelPath(model), .rounding = std::move(rounding)} {
  const absl::StatusOr<std::string> fingerprint = FingerprintOf(label_.model);
  outcome_.keeping = fingerprint.status();
  if (!fingerprint.ok()) return;
  label_.fingerprint = *fingerprint;
  auto reader = EntryReader::Open(EntryPath(options_.folder, label_), label_.fingerprint);
  if (reader.ok()) {
    reader_.emplace(*std::move(reader));
  } else if (!absl::IsNotFound(reader.status())) {
    outcome_.reading = reader.status();
  }
}

absl::StatusOr<QuantMatrix> Entry::Get(const MatrixKey& key,
                                       absl::FunctionRef<absl::StatusOr<QuantMatrix>()> quantize,
                                       ThreadPool& pool) {
  if (reader_) {
    absl::StatusOr<QuantMatrix> cached = reader_->Read(key, pool);
    if (cached.ok()) {
      read_.push_back(key);
      outcome_.read_bytes += cached->bytes();
      return cached;
    }
    if (!absl::IsNotFound(cached.status())) outcome_.reading = cached.status();
  }
  ASSIGN_OR_RETURN(QuantMatrix matrix, quantize());
  outcome_.quantized_bytes += matrix.bytes();
  if (outcome_.keeping.ok()) outcome_.keeping = Keep(key, matrix, pool);
  // A full disk gets its space back at once.
  if (!outcome_.keeping.ok()) partial_.reset();
  return matrix;
}

absl::Status Entry::Keep(const MatrixKey& key, const QuantMatrix& matrix, ThreadPool& pool) {
  if (partial_ == nullptr) {
    ASSIGN_OR_RETURN(partial_, PartialEntry::Claim(EntryPath(options_.folder, label_)));
    ASSIGN_OR_RETURN(writer_, EntryWriter::Start(partial_->file(), label_));
  }
  if (reserved_bytes_ < expected_bytes_) {
    reserved_bytes_ = std::max(expected_bytes_, writer_->bytes());
    RETURN_IF_ERROR(partial_->Resize(reserved_bytes_, options_.max_bytes));
  }
  return writer_->Write(key, matrix, pool);
}

absl::Status Entry::Publish() {
  // The new entry replaces one that was damaged or incomplete, so it takes over what that had.
  ThreadPool pool(1);
  for (const MatrixKey& key : read_) {
    ASSIGN_OR_RETURN(const QuantMatrix matrix, reader_->Read(key, pool));
    RETURN_IF_ERROR(writer_->Write(key, matrix, pool));
  }
  RETURN_IF_ERROR(writer_->Finish());
  RETURN_IF_ERROR(partial_->Resize(writer_->bytes(), options_.max_bytes));
  return partial_->Publish();
}

absl::StatusOr<Outcome> Entry::Commit() {
  if (FingerprintOf(label_.model).value_or("") != label_.fingerprint) {
    absl::Status changed = absl::AbortedError("a file of the model changed while it was loading");
    if (!read_.empty()) return changed;
    outcome_.keeping = changed;
  }
  if (partial_ != nullptr && outcome_.keeping.ok()) outcome_.keeping = Publish();
  partial_.reset();
  return outcome_;
}

absl::StatusOr<std::vector<Outcome>> WeightCache::Commit() {
  std::vector<Outcome> outcomes;
  for (Entry& entry : entries_) {
    ASSIGN_OR_RETURN(outcomes.emplace_back(), entry.Commit());
  }
  return outcomes;
}

}  // namespace bitsift::weight_cache
