#include "server/checkpoint/safetensors/tensor_files.h"

#include <sys/stat.h>

#include <cstring>
#include <fstream>

#include "absl/strings/str_replace.h"
#include "tests/testing.h"

namespace bitsift::checkpoint {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;

// Not in the order of its data, and of an odd length, so that the data is not aligned.
constexpr const char* kHeader =
    R"({"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[4,16]},"__metadata__":{"format":"pt"},)"
    R"("scalar":{"data_offsets":[0,4],"shape":[],"dtype":"F32"},)"
    R"("empty":{"dtype":"I64","shape":[5,0],"data_offsets":[4,4]}}  )";
constexpr const char* kData = "0123456789abcdef";

std::string Safetensors(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

std::string OneTensor(const std::string& name, const std::string& bytes) {
  return Safetensors(absl::StrFormat(R"({"%s":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}})",
                                     name, bytes.size(), bytes.size()),
                     bytes);
}

std::string_view Text(std::span<const std::byte> data) {
  return {reinterpret_cast<const char*>(data.data()), data.size()};
}

// The resident size of the mapping that holds `address`.
int64_t ResidentKilobytes(const void* address) {
  std::ifstream maps("/proc/self/smaps");
  bool inside = false;
  for (std::string line; std::getline(maps, line);) {
    char* end = nullptr;
    const uintptr_t start = std::strtoull(line.c_str(), &end, 16);
    if (*end == '-') {
      const auto place = reinterpret_cast<uintptr_t>(address);
      inside = start <= place && place < std::strtoull(end + 1, nullptr, 16);
    } else if (inside && line.starts_with("Rss:")) {
      return std::stoll(line.substr(4));
    }
  }
  ADD_FAILURE() << "the address is not mapped";
  return 0;
}

class CheckpointTest : public ::testing::Test {
 protected:
  absl::StatusOr<TensorFiles> Open() { return TensorFiles::Open(folder_.path()); }

  absl::StatusOr<TensorFiles> OpenFile(const std::string& contents) {
    folder_.Write("model.safetensors", contents);
    return Open();
  }

  absl::StatusOr<TensorFiles> OpenShards(const std::string& weight_map) {
    folder_.Write("model.safetensors.index.json", R"({"weight_map":)" + weight_map + "}");
    return Open();
  }

  TempFolder folder_;
};

TEST_F(CheckpointTest, ReadsTensorsScalarsAndEmptyTensors) {
  ASSERT_OK_AND_ASSIGN(const TensorFiles checkpoint, OpenFile(Safetensors(kHeader, kData)));
  ASSERT_THAT(checkpoint.tensors, ElementsAre(Key("a"), Key("empty"), Key("scalar")));
  const StoredTensor& a = checkpoint.tensors.at("a");
  EXPECT_EQ(a.dtype, "BF16");
  EXPECT_THAT(a.shape, ElementsAre(2, 3));
  EXPECT_EQ(Text(a.data), "456789abcdef");
  EXPECT_EQ(Text(checkpoint.tensors.at("scalar").data), "0123");
  EXPECT_THAT(checkpoint.tensors.at("empty").data, IsEmpty());
}

TEST_F(CheckpointTest, SaysThatAFileIsCutOffWhereverItEnds) {
  const std::string file = Safetensors(kHeader, kData);
  for (size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT(OpenFile(file.substr(0, size)),
                IsError(StatusCode::kDataLoss, "model.safetensors: the file is cut off"))
        << size;
  }
}

TEST_F(CheckpointTest, NamesEachFaultInAHeader) {
  const struct {
    const char* good;
    const char* bad;
    const char* message;
  } faults[] = {
      {"BF16", "BF17", R"(tensor "a": unknown dtype "BF17")"},
      {R"("BF16")", "16", R"("dtype" must be a string)"},
      {R"("shape":[2,3],)", "", R"("shape" is missing)"},
      {"[2,3]", "[2,4]", "takes 16 bytes"},
      {"[2,3]", "[-2,-3]", "must be a list of sizes"},
      {"[2,3]", "[2.0,3]", "must be a list of sizes"},
      {"[2,3]", "[9223372036854775811,2]", "must be a list of sizes"},
      {"[2,3]", "[4294967296,4294967296]", "overflows"},
      {R"("BF16","shape":[2,3])", R"("F4","shape":[25])", "no whole number of bytes"},
      {"[4,16]", "[16,4]", "takes 12 bytes"},
      {"[4,16]", "[4]", "takes 12 bytes"},
      {"[4,16]", "[2,14]", "overlaps another"},
      {"[4,16]", "[9223372036854775795,9223372036854775807]", "follows a gap"},
      {R"("empty")", R"("scalar")", "follows a gap"},
      {"}}  ", "}", "header: not valid JSON"},
      {R"({"a")", R"( {"a")", "no JSON header"},
  };
  for (const auto& [good, bad, message] : faults) {
    EXPECT_THAT(OpenFile(Safetensors(absl::StrReplaceAll(kHeader, {{good, bad}}), kData)),
                IsError(StatusCode::kInvalidArgument, message))
        << bad;
  }
}

TEST_F(CheckpointTest, AnyFlippedBitInTheHeaderGivesAnErrorOrTheSameData) {
  const std::string good = Safetensors(kHeader, kData);
  for (size_t bit = 0; bit < 8 * (good.size() - std::strlen(kData)); ++bit) {
    std::string file = good;
    file[bit / 8] ^= 1 << bit % 8;
    const auto tensors = ParseSafetensors(std::as_bytes(std::span(file)));
    if (!tensors.ok()) continue;
    for (const auto& [name, tensor] : *tensors) {
      EXPECT_THAT(Text(tensor.data), ::testing::AnyOf("", "0123", "456789abcdef")) << bit;
    }
  }
}

TEST_F(CheckpointTest, SaysWhatAnotherKindOfFileIs) {
  const std::pair<std::string, const char*> files[] = {
      {"version https://git-lfs.github.com/spec/v1\noid sha256:5a\nsize 9\n", "Git LFS pointer"},
      {"PK\x03\x04 and more", "zip archive"},
      {"<!DOCTYPE html>", "web page"},
      {std::string(64, '\xff'), "the limit is 100000000"},
      {std::string(64, '\0'), "no JSON header"},
      {Safetensors(kHeader, kData) + "xyz", "3 bytes follow the last tensor"},
  };
  for (const auto& [contents, message] : files) {
    EXPECT_THAT(OpenFile(contents), IsError(StatusCode::kInvalidArgument, message));
  }
}

TEST_F(CheckpointTest, ExplainsAFolderWithoutSafetensors) {
  EXPECT_THAT(Open(), IsError(StatusCode::kNotFound, "has no weights"));
  folder_.Write("pytorch_model.bin", "");
  EXPECT_THAT(Open(), IsError(StatusCode::kInvalidArgument, "pickle (pytorch_model.bin)"));
  ASSERT_EQ(mkfifo((folder_.path() / "model.safetensors").c_str(), 0600), 0);
  EXPECT_THAT(Open(), IsError(StatusCode::kInvalidArgument, "not a regular file"));
}

TEST_F(CheckpointTest, ReadsShardsThroughLinks) {
  const TempFolder blobs;
  folder_.Write("one", OneTensor("x", "first"));
  create_symlink(blobs.Write("blob", OneTensor("y", "second")), folder_.path() / "two");
  ASSERT_OK_AND_ASSIGN(const TensorFiles checkpoint, OpenShards(R"({"x":"one","y":"two"})"));
  EXPECT_EQ(Text(checkpoint.tensors.at("x").data), "first");
  EXPECT_EQ(Text(checkpoint.tensors.at("y").data), "second");
}

TEST_F(CheckpointTest, RefusesShardsThatDisagreeWithTheirIndex) {
  folder_.Write("one", OneTensor("x", "first"));
  folder_.Write("copy", OneTensor("x", "second"));
  EXPECT_THAT(OpenShards(R"({"x":"one","y":"two"})"), IsError(StatusCode::kNotFound, "/two"));
  EXPECT_THAT(OpenShards(R"({"x":"one","y":"one"})"),
              IsError(StatusCode::kInvalidArgument, R"(lacks tensor "y")"));
  EXPECT_THAT(OpenShards(R"({"x":"copy","y":"one"})"),
              IsError(StatusCode::kInvalidArgument, R"("x" is in another shard too)"));
  EXPECT_THAT(OpenShards("[]"), IsError(StatusCode::kInvalidArgument, "weight_map"));
}

TEST_F(CheckpointTest, KeepsShardsInTheirFolder) {
  const TempFolder other;
  const std::filesystem::path outside = other.Write("shard", OneTensor("x", "first"));
  for (const std::string& shard : {outside.string(), relative(outside, folder_.path()).string(),
                                   std::string(".."), std::string(R"(a\u0000b)"), std::string()}) {
    EXPECT_THAT(OpenShards(R"({"x":")" + shard + "\"}"),
                IsError(StatusCode::kInvalidArgument, "a file name in the same folder"));
  }
}

TEST_F(CheckpointTest, EvictsItsOwnPagesAndNoOthers) {
  const std::string contents(size_t{4} << 20, 'w');
  ASSERT_OK_AND_ASSIGN(const TensorFiles checkpoint, OpenFile(OneTensor("x", contents)));
  const std::span<const std::byte> data = checkpoint.tensors.at("x").data;
  ASSERT_TRUE(Text(data) == contents);
  EXPECT_GE(ResidentKilobytes(data.data()), 4096);

  checkpoint.files[0].Evict(data);
  checkpoint.files[0].Evict(std::as_bytes(std::span(contents)));
  EXPECT_EQ(ResidentKilobytes(data.data()), 0);
  EXPECT_TRUE(Text(data) == contents);
}

}  // namespace
}  // namespace bitsift::checkpoint
