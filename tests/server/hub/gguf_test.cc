#include "server/checkpoint/common/model_files.h"
#include "tests/server/hub/hub_testing.h"

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class GgufHubTest : public HubTest {
 protected:
  GgufHubTest() {
    model_.files = {{"README.md", "text"}};
    for (const char* name :
         {"m-Q4_K_M.gguf", "m.q4_k.gguf", "m-F16.gguf", "m-BF16.gguf", "mmproj-m-F16.gguf",
          "m-imatrix.gguf", "m-Q2_K.gguf", "m-UD-Q2_K.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf",
          "Q8_0/m-Q8_0-00002-of-00002.gguf", "../m-Q6_K.gguf"}) {
      model_.files[name] = gguf_ + name;
    }
    Serve();
  }

  // The name of the file that `model` gives, or else the error.
  std::string Pick(const std::string& model) {
    const absl::StatusOr<fs::path> path = Resolve(model);
    if (!path.ok()) return std::string(WithGgufChoices(path.status(), model).message());
    return Contents(*path).substr(gguf_.size());
  }

  const std::string gguf_ = Contents(FixturePath("gguf/gpt2/model.gguf"));
};

TEST_F(GgufHubTest, ATagPicksOneFileInAnyCase) {
  EXPECT_EQ(Pick("owner/model:q4_k_m"), "m-Q4_K_M.gguf");
  EXPECT_THAT(checkpoint::ListFolder(snapshot_), ElementsAre("m-Q4_K_M.gguf"));
  EXPECT_EQ(Pick("owner/model:Q4_K@v1"), "m.q4_k.gguf");
  EXPECT_EQ(Pick("owner/model@refs/pr/1:F16"), "m-F16.gguf");
  EXPECT_EQ(Contents(cache_ / "refs/v1") + Contents(cache_ / "refs/refs/pr/1"),
            std::string(kCommit) + kCommit);
  EXPECT_EQ(Pick("hf.co/owner/model:UD-Q2_K"), "m-UD-Q2_K.gguf");
  EXPECT_EQ(Pick("owner/model:m-Q2_K.gguf"), "m-Q2_K.gguf");
}

TEST_F(GgufHubTest, FetchesAllShardsFromASubfolder) {
  EXPECT_EQ(Pick("owner/model:Q8_0"), "Q8_0/m-Q8_0-00001-of-00002.gguf");
  const std::string second = "Q8_0/m-Q8_0-00002-of-00002.gguf";
  EXPECT_EQ(Contents(snapshot_ / second), gguf_ + second);
  remove(snapshot_ / second);
  model_.files.erase(second);
  Serve();
  EXPECT_THAT(Pick("owner/model:Q8_0"), EndsWith("has no " + second));
}

TEST_F(GgufHubTest, ListsTheChoices) {
  const std::string all = "from Q8_0, BF16, F16, m-Q2_K.gguf, Q4_K_M, m-UD-Q2_K.gguf, q4_k";
  EXPECT_THAT(Pick("owner/model"), EndsWith(all));
  EXPECT_THAT(Pick("owner/model:Q6_K"), EndsWith(all));
  EXPECT_THAT(Pick("owner/model:Q2_K"), EndsWith("from m-Q2_K.gguf, m-UD-Q2_K.gguf"));
  model_.files["config.json"] = "config";
  Serve();
  EXPECT_THAT(Pick("owner/model"), EndsWith(all));
  for (const char* model : {"owner/model:", "owner/model:../x", "a/b:c:d", "models/typo.gguf"}) {
    EXPECT_THAT(Pick(model), testing::StartsWith("there is no folder or file")) << model;
  }
}

TEST_F(GgufHubTest, StartsFromTheCacheWhateverTheHubDoes) {
  ASSERT_OK(Resolve("owner/model:Q8_0"));
  hub_.TakeRequests();
  ASSERT_OK(Resolve("owner/model:Q8_0"));
  EXPECT_THAT(hub_.TakeRequests(), SizeIs(1));
  for (const Reply& answer : {Reply{.is_silent = true}, Reply{.status = 404}}) {
    AnswerAllWith(answer);
    EXPECT_OK(Resolve("owner/model:Q8_0"));
  }
  hub_.TakeRequests();
  EXPECT_OK(Resolve(std::string("owner/model:Q8_0@") + kCommit));
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_OK(Resolve("owner/model:Q8_0"));
  EXPECT_THAT(Pick("owner/model:F16"), EndsWith("choose from Q8_0"));
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(GgufHubTest, FollowsABranchAndReusesAnUnchangedFile) {
  ASSERT_OK(Resolve("owner/model:F16"));
  model_.commit = kNextCommit;
  Serve(".gguf", [](const Request& request, Reply&) { EXPECT_EQ(request.method, "HEAD"); });
  EXPECT_EQ(Resolve("owner/model:F16").value_or(""),
            cache_ / "snapshots" / kNextCommit / "m-F16.gguf");
}

TEST_F(GgufHubTest, RefusesAfterOnlyTheHeader) {
  for (const auto& [old_text, text] : {std::pair<std::string, std::string>{"gpt2", "rwkv"},
                                       {"smollm", "viking"},
                                       {"norm_epsilon", "norm_upsilon"}}) {
    model_.files["m-F16.gguf"] =
        std::string(gguf_).replace(gguf_.find(old_text), text.size(), text);
    Serve();
    EXPECT_THAT(Resolve("owner/model:F16"), IsError(StatusCode::kUnimplemented, text));
  }
  EXPECT_FALSE(exists(cache_ / "blobs"));
}

TEST_F(GgufHubTest, AFailedUpdateServesTheOlderFile) {
  ASSERT_OK(Resolve("owner/model:Q8_0"));
  Commit();
  Serve("00002-of-00002.gguf", Fail("GET", {.status = 503}));
  EXPECT_EQ(Pick("owner/model:Q8_0"), "Q8_0/m-Q8_0-00001-of-00002.gguf");
  EXPECT_EQ(logged_commit_, std::string("owner/model@") + kCommit);
  EXPECT_EQ(Contents(cache_ / "refs/main"), kCommit);
}

TEST_F(GgufHubTest, AFileStaysUsableWhenAnotherMovesTheRef) {
  ASSERT_OK(Resolve("owner/model:F16"));
  Commit();
  EXPECT_EQ(Pick("owner/model:BF16"), "m-BF16.gguf 2");
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(Pick("owner/model:F16"), "m-F16.gguf");
  EXPECT_EQ(Pick("owner/model:BF16"), "m-BF16.gguf 2");
}

TEST_F(GgufHubTest, WaitsAsToldForTheListAndForTheHeader) {
  for (const char* path : {"/revision/main", ".gguf"}) {
    remove_all(cache_);
    Serve(path, Fail("GET", {429, {{"Retry-After", "30"}}}, 1));
    EXPECT_EQ(Pick("owner/model:F16"), "m-F16.gguf");
    EXPECT_THAT(waits_, ElementsAre(30));
  }
}

TEST_F(GgufHubTest, AFilesPathNeedsNoList) {
  Serve("", [](const Request& request, Reply& reply) {
    if (request.path.starts_with("/api/")) reply = {.status = 404};
  });
  EXPECT_THAT(Pick("owner/model:F16"), testing::HasSubstr("cannot list"));
  EXPECT_EQ(Pick("owner/model:m-F16.gguf"), "m-F16.gguf");
}

}  // namespace
}  // namespace bitsift::hub
