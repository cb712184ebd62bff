// The weight cache's entries. An input is the file of one.

#include <fcntl.h>

#include <algorithm>

#include "base/files.h"
#include "server/weight_cache/entry_file.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

constexpr const char* kFingerprint = "f00d";

weight_cache::MatrixKey KeyOfMatrix(int number) {
  return {"m" + std::to_string(number), {Codec::kInt4, 32}, /*rows=*/2, /*columns=*/64};
}

QuantMatrix NumberedMatrix(int number) {
  const weight_cache::MatrixKey key = KeyOfMatrix(number);
  QuantMatrix matrix(key.format, key.rows, key.columns);
  for (int row = 0; row < key.rows; ++row)
    std::ranges::fill(matrix.mutable_codes(row), static_cast<std::byte>(16 * number + row));
  return matrix;
}

bool CheckWeights(std::string_view input) {
  static ThreadPool pool(1);
  const std::filesystem::path path = WriteFolder({{"entry", std::string(input)}}) / "entry";
  const bool has_label = Accepted(weight_cache::ReadLabel(path));
  const auto reader = weight_cache::EntryReader::Open(path, kFingerprint);
  if (!reader.ok()) return false;
  REQUIRE(has_label);
  for (int number = 0; number < 3; ++number) {
    const absl::StatusOr<QuantMatrix> read = reader->Read(KeyOfMatrix(number), pool);
    if (!read.ok()) continue;
    const QuantMatrix written = NumberedMatrix(number);
    for (int row = 0; row < written.rows(); ++row) {
      REQUIRE(std::ranges::equal(read->codes(row), written.codes(row)));
      REQUIRE(std::ranges::equal(read->scales<std::byte>(row), written.scales<std::byte>(row)));
    }
  }
  return true;
}

std::vector<std::string> WeightsExamples() {
  ThreadPool pool(1);
  const std::filesystem::path path = WriteFolder({{"entry", ""}}) / "entry";
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  auto writer = weight_cache::EntryWriter::Start(file.get(), {"model", "int4", kFingerprint});
  REQUIRE(writer.ok());
  for (int number = 0; number < 3; ++number)
    REQUIRE(writer->Write(KeyOfMatrix(number), NumberedMatrix(number), pool).ok());
  REQUIRE(writer->Finish().ok());
  return {ReadFile(path).value()};
}

}  // namespace

const Target kWeights = {"weights", CheckWeights, WeightsExamples, "fingerprint model rounding"};

}  // namespace bitsift::fuzz
