// The file of one entry, which only the program that wrote it reads past the label:
//
//   the label    a line of JSON
//   matrices     each in bands of rows; a band is followed by its CRC-32
//   the index    JSON: the offset of each matrix, by its id
//   8 bytes      the offset of the index
//
// A band's CRC also covers the fingerprint, the matrix's id and the band's number. So damage
// anywhere, even to the index, can only make a read fail, and a writer need not sync.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "base/system/file_descriptor.h"
#include "base/thread_pool.h"
#include "kernels/quant/quant_matrix.h"

namespace bitsift::weight_cache {

struct Label {
  std::string model;     // its CanonicalModelPath
  std::string rounding;  // for people: "int4g32, head int8g32"
  std::string fingerprint;
};

// A quantized matrix that has no input map.
struct MatrixKey {
  std::string name;
  QuantFormat format;
  int64_t rows = 0;
  int64_t columns = 0;

  std::string Id() const;
};

// Works on an unfinished file too.
absl::StatusOr<Label> ReadLabel(const std::filesystem::path& path);

// It keeps working if the file is removed or replaced.
class EntryReader {
 public:
  // NOT_FOUND unless there is an entry with this fingerprint, and DATA_LOSS if it is damaged.
  // Refuses a file that another user could have planted. Marks the entry as just used.
  static absl::StatusOr<EntryReader> Open(const std::filesystem::path& path,
                                          const std::string& fingerprint);

  // NOT_FOUND if the entry has no such matrix, and DATA_LOSS if it cannot be read back exactly.
  absl::StatusOr<QuantMatrix> Read(const MatrixKey& key, ThreadPool& pool) const;

 private:
  EntryReader(FileDescriptor file, std::string fingerprint)
      : file_(std::move(file)), fingerprint_(std::move(fingerprint)) {}

  FileDescriptor file_;
  std::string fingerprint_;
  std::map<std::string, int64_t> offsets_;
};

class EntryWriter {
 public:
  // Writes the label to `file`, which must stay open while the writer is used.
  static absl::StatusOr<EntryWriter> Start(int file, const Label& label);

  // Does nothing for a key that has been written.
  absl::Status Write(const MatrixKey& key, const QuantMatrix& matrix, ThreadPool& pool);

  // Writes the index. The file must then be cut to bytes().
  absl::Status Finish();

  int64_t bytes() const { return end_; }  // written so far

 private:
  EntryWriter(int file, std::string fingerprint)
      : file_(file), fingerprint_(std::move(fingerprint)) {}

  absl::Status Append(const std::string& text);

  int file_;
  std::string fingerprint_;
  std::map<std::string, int64_t> offsets_;
  int64_t end_ = 0;
};

}  // namespace bitsift::weight_cache
