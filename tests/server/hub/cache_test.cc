#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <atomic>
#include <csignal>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "server/checkpoint/common/model_files.h"
#include "tests/server/hub/hub_testing.h"

namespace {

constexpr int kUnforced = -1;
std::atomic<int> forced_flock_error = kUnforced;
std::atomic<int> forced_symlink_error = kUnforced;

int ResultOfForcedError(int error) {
  errno = error;
  return error == 0 ? 0 : -1;
}

}  // namespace

// These take the place of the C library's, to imitate file systems that lack them.
extern "C" int flock(int file, int operation) noexcept {
  if (forced_flock_error != kUnforced) return ResultOfForcedError(forced_flock_error);
  return static_cast<int>(syscall(SYS_flock, file, operation));
}

extern "C" int symlink(const char* target, const char* path) noexcept {
  if (forced_symlink_error != kUnforced) return ResultOfForcedError(forced_symlink_error);
  return symlinkat(target, AT_FDCWD, path);
}

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

// Takes away this process's right to change a folder, to the end of the scope.
class ReadOnlyFolder {
 public:
  explicit ReadOnlyFolder(fs::path folder) : folder_(std::move(folder)) {
    SetMode(0555);
    // Root may write anywhere.
    EXPECT_EQ(seteuid(user_ == 0 ? 65534 : user_), 0);
  }

  ~ReadOnlyFolder() {
    EXPECT_EQ(seteuid(user_), 0);
    SetMode(0755);
  }

 private:
  void SetMode(mode_t mode) const {
    chmod(folder_.c_str(), mode);
    for (const auto& entry : fs::recursive_directory_iterator(folder_)) {
      chmod(entry.path().c_str(), mode);
    }
  }

  const fs::path folder_;
  const uid_t user_ = geteuid();
};

TEST_F(HubTest, WaitsForWhoeverHoldsTheLockAndTakesTheirFile) {
  const std::string etag = EtagOf(kWeights);
  const fs::path path = home_.Write("hub/.locks/models--owner--model/" + etag + ".lock", "");
  const FileDescriptor lock(open(path.c_str(), O_RDWR));
  ASSERT_EQ(flock(lock.get(), LOCK_EX), 0);
  ASSERT_OK(Resolve("owner/model", [&](std::string_view task, int64_t, int64_t) {
    if (task != "Downloading model.safetensors") return;
    home_.Write("hub/models--owner--model/blobs/" + etag, kWeights);
    flock(lock.get(), LOCK_UN);
  }));
  EXPECT_EQ(CachedWeights(), kWeights);
  EXPECT_THAT(TakeWeightOffsets(), IsEmpty());
}

TEST_F(HubTest, ManyAtOnceDownloadEachFileOnce) {
  std::vector<std::future<absl::StatusOr<fs::path>>> runs(6);
  for (auto& run : runs)
    run = std::async(std::launch::async,
                     [] { return ResolveModel("owner/model", {.text = true, .weights = true}); });
  for (auto& run : runs) EXPECT_OK(run.get());
  EXPECT_EQ(CachedWeights(), kWeights);
  EXPECT_THAT(TakeWeightOffsets(), SizeIs(1));
}

TEST_F(HubTest, AStuckHolderOfTheLockDoesNotHoldUpACachedModel) {
  ASSERT_OK(Resolve());
  Commit();
  const std::string etag = EtagOf(model_.files["config.json"]);
  const fs::path path = home_.Write("hub/.locks/models--owner--model/" + etag + ".lock", "");
  const FileDescriptor lock(open(path.c_str(), O_RDWR));
  ASSERT_EQ(flock(lock.get(), LOCK_EX), 0);
  setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  EXPECT_THAT(warnings_, HasSubstr("another process is downloading it"));
}

TEST_F(HubTest, NeedsNoLocksThatWork) {
  const absl::Cleanup restore = [] { forced_flock_error = kUnforced; };
  // With 0, every caller gets the lock.
  for (const int error : {ENOSYS, ENOLCK, EOPNOTSUPP, 0}) {
    forced_flock_error = error;
    remove_all(cache_);
    // A second process runs from start to end while the first is about to receive the weights.
    bool has_raced = false;
    ASSERT_OK(Resolve("owner/model", [&](std::string_view task, int64_t, int64_t) {
      if (task != "Downloading model.safetensors" || std::exchange(has_raced, true)) return;
      EXPECT_OK(ResolveModel("owner/model", {.weights = true}));
    }));
    EXPECT_THAT(TakeWeightOffsets(), ElementsAre(0, 0));
    EXPECT_EQ(CachedWeights(), kWeights);
    EXPECT_THAT(checkpoint::ListFolder(cache_ / "blobs"), SizeIs(model_.files.size()));
  }
}

TEST_F(HubTest, WithoutLinksTheSnapshotHoldsTheOnlyCopy) {
  const absl::Cleanup restore = [] { forced_symlink_error = kUnforced; };
  for (const int error : {EPERM, EOPNOTSUPP}) {
    forced_symlink_error = error;
    remove_all(cache_);
    ASSERT_OK(Resolve());
    EXPECT_EQ(CachedWeights(), kWeights);
    EXPECT_THAT(checkpoint::ListFolder(cache_ / "blobs"), IsEmpty());
    ASSERT_OK(Resolve());
    EXPECT_THAT(TakeWeightOffsets(), SizeIs(1));
  }
}

TEST_F(HubTest, TurningLinksOffBreaksNoOlderSnapshot) {
  ASSERT_OK(Resolve());
  setenv("HF_HUB_DISABLE_SYMLINKS", "1", 1);
  model_.commit = kNextCommit;
  Serve();
  ASSERT_OK(Resolve());
  EXPECT_FALSE(is_symlink(next_snapshot_ / "model.safetensors"));
  EXPECT_EQ(Contents(next_snapshot_ / "model.safetensors"), kWeights);
  EXPECT_EQ(CachedWeights(), kWeights);
}

TEST_F(HubTest, AReadOnlyCacheServesWhileTheHubIsUp) {
  ASSERT_OK(Resolve());
  // As another program might leave it.
  remove_all(cache_ / ".no_exist");
  remove(snapshot_ / "tokenizer_config.json");
  const ReadOnlyFolder read_only(home_.path());
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  EXPECT_THAT(warnings_, HasSubstr("cannot download tokenizer_config.json: cannot write"));
  Commit();
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  EXPECT_THAT(warnings_, HasSubstr("using the cached commit"));
}

TEST_F(HubTest, AReadOnlyCacheNeedsNoRefForACommitThatItHas) {
  ASSERT_OK(Resolve(std::string("owner/model@") + kCommit));
  const ReadOnlyFolder read_only(home_.path());
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  EXPECT_FALSE(exists(cache_ / "refs"));
}

TEST_F(HubTest, AFullDiskLeavesTheOlderCommitAndThePartThatFitted) {
  ASSERT_OK(Resolve());
  model_.files["model.safetensors"].resize(5000, 'x');
  Commit();
  {
    rlimit limit = {};
    ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &limit), 0);
    const absl::Cleanup restore = [limit, handler = signal(SIGXFSZ, SIG_IGN)] {
      setrlimit(RLIMIT_FSIZE, &limit);
      signal(SIGXFSZ, handler);
    };
    limit.rlim_cur = 1000;
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_EQ(Resolve().value_or(""), snapshot_);
  }
  EXPECT_THAT(warnings_, HasSubstr("cannot write"));
  EXPECT_EQ(Contents(cache_ / "refs/main"), kCommit);
  hub_.TakeRequests();
  EXPECT_EQ(Resolve().value_or(""), next_snapshot_);
  EXPECT_THAT(TakeWeightOffsets(), ElementsAre(1000));
}

TEST_F(HubTest, AnAlteredFileIsReportedAndKeptUntilTheUserDeletesIt) {
  ASSERT_OK(Resolve());
  WriteInCache("blobs/" + EtagOf("template"), "tenplate");
  const fs::path file = snapshot_ / "tokenizer_config.json";
  ASSERT_OK(Resolve());
  EXPECT_THAT(warnings_, HasSubstr(file.string() + " differs from the hub's"));
  EXPECT_EQ(Contents(file), "tenplate");
  remove(file);
  ASSERT_OK(Resolve());
  EXPECT_EQ(warnings_, "");
  EXPECT_EQ(Contents(file), "template");
}

TEST_F(HubTest, MendsALinkWithNoBlobAndARefThatIsEmpty) {
  ASSERT_OK(Resolve());
  remove(cache_ / "blobs" / EtagOf(kWeights));
  WriteInCache("refs/main", "");
  ASSERT_OK(Resolve());
  EXPECT_EQ(CachedWeights(), kWeights);
  EXPECT_EQ(Contents(cache_ / "refs/main"), kCommit);
}

}  // namespace
}  // namespace bitsift::hub
