#include "server/weight_cache/weight_cache.h"

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <random>
#include <thread>

#include "base/files.h"
#include "server/weight_cache/fingerprint.h"
#include "tests/testing.h"

namespace bitsift::weight_cache {
namespace {

namespace fs = std::filesystem;

using ::testing::IsEmpty;
using ::testing::SizeIs;

// The first has two bands. Together they have every part that a row can have.
const std::vector<MatrixKey> kKeys = {
    {"a", {Codec::kInt8, 32}, 40, 4000},
    {"b", {Codec::kInt3, 16, ScaleType::kF16, Shift::kZeroPoint}, 3, 50},
    {"c", {Codec::kInt4, 32, ScaleType::kTwoLevel, Shift::kOffset}, 5, 512}};

QuantMatrix MatrixFor(const MatrixKey& key) {
  return QuantMatrix::Random(key.format, key.rows, key.columns, 1, key.name[0]);
}

std::string BytesIn(const QuantMatrix& matrix) {
  std::string bytes;
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    const float factor = matrix.row_factor(row);
    for (const std::span<const std::byte> part :
         {matrix.codes(row), matrix.scales<std::byte>(row), matrix.shifts<std::byte>(row),
          std::as_bytes(matrix.span_factors(row)), std::as_bytes(std::span(&factor, 1))}) {
      bytes.append(reinterpret_cast<const char*>(part.data()), part.size());
    }
  }
  return bytes;
}

class WeightCacheTest : public testing::Test {
 protected:
  WeightCacheTest() {
    home_.Write("model/config.json", "{}");
    home_.Write("model/model.safetensors", "weights");
  }

  // Gets every matrix, and requires it to be the right one.
  void Fill(WeightCache& cache, const std::string& rounding = "int8",
            std::span<const MatrixKey> keys = kKeys) const {
    ThreadPool pool(2);
    Entry& entry = cache.Open(model_, rounding);
    for (const MatrixKey& key : keys)
      entry.Expect(QuantMatrix::BytesOf(key.format, key.rows, key.columns));
    for (const MatrixKey& key : keys) {
      const auto matrix = entry.Get(key, [&] { return MatrixFor(key); }, pool);
      EXPECT_TRUE(BytesIn(matrix.value()) == BytesIn(MatrixFor(key))) << key.name;
    }
  }

  Outcome Start(const std::string& rounding = "int8", std::span<const MatrixKey> keys = kKeys) {
    WeightCache cache(options_);
    Fill(cache, rounding, keys);
    return cache.Commit().value().at(0);
  }

  bool Hits(const std::string& rounding = "int8") { return Start(rounding).quantized_bytes == 0; }

  std::vector<StoredEntry> Entries() const { return ListEntries(options_.folder); }

  std::vector<std::string> Roundings() const {
    std::vector<std::string> roundings;
    for (const StoredEntry& entry : Entries()) roundings.push_back(ReadLabel(entry.path)->rounding);
    return roundings;
  }

  // Files' times are too coarse to order starts that follow at once.
  void LetTimePass() const {
    for (const StoredEntry& entry : Entries())
      fs::last_write_time(entry.path, fs::last_write_time(entry.path) - std::chrono::hours(1));
  }

  const TempFolder home_;
  fs::path model_ = home_.path() / "model";
  Options options_ = {home_.path() / "cache/weights", 10 << 20};
};

TEST_F(WeightCacheTest, TheSecondStartQuantizesNothing) {
  const Outcome first = Start();
  EXPECT_OK(first.keeping);
  EXPECT_EQ(first.read_bytes, 0);
  const Outcome second = Start();
  EXPECT_EQ(second.quantized_bytes, 0);
  EXPECT_EQ(second.read_bytes, first.quantized_bytes);
  EXPECT_FALSE(Hits("int8, seed 1"));
  model_ = home_.path() / "cache/../model/";
  EXPECT_TRUE(Hits());
}

TEST_F(WeightCacheTest, OnlyTheOwnerCanReadIt) {
  Start();
  EXPECT_EQ(fs::status(options_.folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(Entries().at(0).path).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(WeightCacheTest, AnotherUsersEntryIsNotTrusted) {
  Start();
  if (chown(Entries().at(0).path.c_str(), 12345, -1) != 0) GTEST_SKIP() << "it needs root";
  const Outcome outcome = Start();
  EXPECT_EQ(outcome.read_bytes, 0);
  EXPECT_THAT(outcome.reading, IsError(absl::StatusCode::kPermissionDenied, "another user"));
}

TEST_F(WeightCacheTest, AChangedModelReplacesItsEntry) {
  Start();
  const fs::path weights = model_ / "model.safetensors";
  const fs::file_time_type written = fs::last_write_time(weights);
  home_.Write("model/model.safetensors", "WEIGHTS");
  fs::last_write_time(weights, written);
  EXPECT_FALSE(Hits());
  home_.Write("model/config.json", "[]");
  EXPECT_FALSE(Hits());
  home_.Write("model/README.md", "");
  EXPECT_TRUE(Hits());
  EXPECT_THAT(Entries(), SizeIs(1));
}

TEST_F(WeightCacheTest, EveryShardCounts) {
  home_.Write("model/model.safetensors.index.json", R"({"weight_map": {"a": "odd.bin"}})");
  home_.Write("model-00001-of-00002.gguf", "GGUF");
  for (const auto& [model, shard] : {std::pair("model", "model/odd.bin"),
                                     {"model-00001-of-00002.gguf", "model-00002-of-00002.gguf"}}) {
    home_.Write(shard, "one");
    const std::string before = FingerprintOf(home_.path() / model).value();
    home_.Write(shard, "two");
    EXPECT_NE(FingerprintOf(home_.path() / model).value(), before) << shard;
  }
}

TEST_F(WeightCacheTest, AHubBlobIsKnownInACopyOfTheCacheButNotAfterAnEdit) {
  const std::string blob = "blobs/" + std::string(64, 'a');
  const auto second = std::chrono::floor<std::chrono::seconds>(fs::file_time_type::clock::now()) -
                      std::chrono::hours(1);
  fs::last_write_time(home_.Write(blob, "weights"), second + std::chrono::milliseconds(500));
  fs::create_symlink("../" + blob, model_ / "more.safetensors");
  Start();
  fs::last_write_time(home_.Write("copy", "weights"), second);
  fs::rename(home_.path() / "copy", home_.path() / blob);
  EXPECT_TRUE(Hits());
  fs::last_write_time(home_.Write(blob, "WEIGHTS"), second + std::chrono::seconds(1));
  EXPECT_FALSE(Hits());
}

TEST_F(WeightCacheTest, AModelThatChangesDuringALoadIsNeitherKeptNorMixed) {
  WeightCache writing(options_);
  Fill(writing);
  home_.Write("model/model.safetensors", "newer");
  EXPECT_THAT(writing.Commit()->at(0).keeping, IsError(absl::StatusCode::kAborted, "changed"));
  EXPECT_THAT(Entries(), IsEmpty());

  Start();
  WeightCache reading(options_);
  Fill(reading);
  home_.Write("model/model.safetensors", "newest");
  EXPECT_THAT(reading.Commit(), IsError(absl::StatusCode::kAborted, "changed"));
}

TEST_F(WeightCacheTest, DamageNeverChangesAMatrixAndIsRepaired) {
  const std::span<const MatrixKey> small = std::span(kKeys).subspan(1);
  Start("int8", small);
  const fs::path path = Entries().at(0).path;
  const std::string intact = ReadFile(path).value();
  std::mt19937 random(1);
  int noticed = 0;
  for (int round = 0; round < 150; ++round) {
    std::string bytes = intact;
    // Half of the damage is to the index.
    const size_t at = bytes.size() - 1 - random() % (round % 2 == 0 ? bytes.size() : 100);
    switch (round % 5) {
      case 0: bytes.resize(at); break;
      case 1: bytes.erase(at, 1); break;
      case 2: bytes.insert(at, "1"); break;
      default: bytes[at] = static_cast<char>(bytes[at] ^ 1 << random() % 8);
    }
    home_.Write(path.string(), bytes);
    if (Start("int8", small).quantized_bytes > 0) ++noticed;
    ASSERT_EQ(Start("int8", small).quantized_bytes, 0) << round;
  }
  // The rest hit the words of the label.
  EXPECT_GT(noticed, 135);
}

TEST_F(WeightCacheTest, SwappedMatricesOfOneShapeAreNoticed) {
  const std::vector<MatrixKey> twins = {{"x", {Codec::kInt8, 32}, 2, 32},
                                        {"y", {Codec::kInt8, 32}, 2, 32}};
  Start("int8", twins);
  const fs::path path = Entries().at(0).path;
  std::string bytes = ReadFile(path).value();
  std::swap(bytes[bytes.rfind("x int8")], bytes[bytes.rfind("y int8")]);
  home_.Write(path.string(), bytes);
  EXPECT_THAT(Start("int8", twins).reading, IsError(absl::StatusCode::kDataLoss, "damaged"));
}

TEST_F(WeightCacheTest, TheLeastRecentlyUsedGoesFirst) {
  Start("a");
  options_.max_bytes = Entries().at(0).bytes * 3;
  for (const char* rounding : {"b", "c", "a", "d"}) {
    LetTimePass();
    Start(rounding);
  }
  EXPECT_THAT(Roundings(), testing::ElementsAre("c", "a", "d"));
}

TEST_F(WeightCacheTest, WhatCannotFitEvictsNothing) {
  options_.max_bytes = 100'000;
  Start("small", std::span(kKeys).subspan(1));
  const fs::path other = home_.Write("cache/weights/notes.weights", std::string(200'000, 'x'));
  EXPECT_THAT(Start().keeping, IsError(absl::StatusCode::kResourceExhausted, "--weight-cache-mb"));
  EXPECT_THAT(Roundings(), testing::ElementsAre("small"));
  EXPECT_TRUE(fs::exists(other));
}

TEST_F(WeightCacheTest, ItLeavesHalfOfTheDisk) {
  const auto partial = PartialEntry::Claim(EntryPath(options_.folder, {})).value();
  const auto free = static_cast<int64_t>(fs::space(options_.folder).available);
  EXPECT_THAT(partial->Resize(free / 4 * 3, INT64_MAX),
              IsError(absl::StatusCode::kResourceExhausted, "half"));
}

TEST_F(WeightCacheTest, AnEntryThatIsBeingWrittenCountsAndIsLeftAlone) {
  options_.max_bytes = 250'000;
  WeightCache first(options_);
  Fill(first);
  EXPECT_THAT(Start().keeping, IsError(absl::StatusCode::kAlreadyExists, "another start"));
  EXPECT_THAT(Start("other").keeping, IsError(absl::StatusCode::kResourceExhausted, "leaves"));
  EXPECT_OK(first.Commit()->at(0).keeping);
  EXPECT_TRUE(Hits());
}

TEST_F(WeightCacheTest, ConcurrentStartsAllGetTheirMatrices) {
  options_.max_bytes = 400'000;
  std::vector<std::jthread> threads(4);
  for (unsigned i = 0; i < threads.size(); ++i) {
    threads[i] = std::jthread([this, random = std::mt19937(i)]() mutable {
      for (int round = 0; round < 15; ++round)
        EXPECT_OK(Start(std::to_string(random() % 3)).reading);
    });
  }
  threads.clear();
  EXPECT_THAT(Entries(), SizeIs(testing::AnyOf(1, 2)));
}

TEST_F(WeightCacheTest, AKilledWritersFileIsSweptAway) {
  const auto die_writing = [&] {
    WeightCache cache(options_);
    Fill(cache, "other");
    raise(SIGKILL);
  };
  EXPECT_EXIT(die_writing(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(Entries().at(0).state, StoredEntry::State::kAbandoned);
  Start();
  EXPECT_THAT(Roundings(), testing::ElementsAre("int8"));
}

TEST_F(WeightCacheTest, ALoadThatFailsOrCannotWriteLeavesNothing) {
  {
    WeightCache failed(options_);
    Fill(failed);
  }
  EXPECT_THAT(Entries(), IsEmpty());

  rlimit usual = {};
  getrlimit(RLIMIT_FSIZE, &usual);
  int64_t reserved = 0;
  for (const MatrixKey& key : kKeys) reserved += MatrixFor(key).bytes();
  // With the second limit, the disk fills after the space has been reserved.
  for (const int64_t bytes : {int64_t{1000}, reserved}) {
    const rlimit tight = {static_cast<rlim_t>(bytes), usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &tight);
    const Outcome outcome = Start();
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_THAT(outcome.keeping.ToString(), testing::HasSubstr("cannot write"));
    EXPECT_THAT(Entries(), IsEmpty());
  }

  options_.folder = model_ / "config.json/cache/weights";
  EXPECT_THAT(Start().keeping.ToString(), testing::HasSubstr("cannot make the folder"));
}

}  // namespace
}  // namespace bitsift::weight_cache
