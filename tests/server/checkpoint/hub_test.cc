#include "server/checkpoint/hub.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cstdlib>
#include <future>
#include <span>

#include "base/files.h"
#include "server/checkpoint/model_files.h"
#include "tests/server/checkpoint/mock_hub.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::Field;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using Reply = MockServer::Reply;
using Request = MockServer::Request;

constexpr const char* kCommit = "0123456789012345678901234567890123456789";
constexpr const char* kNextCommit = "abcdefabcdefabcdefabcdefabcdefabcdefabcd";
constexpr const char* kWeights = "abcdefghijklmnopqrstuvwxyz";
constexpr const char* kWeightsSha256 =
    "71c480df93d6ae2f1efad1447c66c9525e316218cf51fc8d9ed832f2daf18b73";

std::string Contents(const fs::path& path) { return ReadFile(path).value_or("(unreadable)"); }

class HubTest : public ::testing::Test {
 protected:
  // Changes the answer to a request.
  using Edit = std::function<void(const Request&, Reply&)>;

  HubTest() {
    for (const char* name : {"HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"}) {
      unsetenv(name);
    }
    setenv("HF_HOME", home_.path().c_str(), 1);
    setenv("HF_ENDPOINT", (hub_.url() + "/").c_str(), 1);
    setenv("no_proxy", "*", 1);
    Serve();
  }

  // Publishes `model_`, with `edit` applied to answers about files whose name ends in `suffix`.
  void Serve(const std::string& suffix = "", const Edit& edit = nullptr) {
    hub_.SetHandler([model = model_, suffix, edit](const Request& request) {
      Reply reply = model.Serve(request);
      if (edit && request.path.ends_with(suffix)) edit(request, reply);
      return reply;
    });
  }

  void AnswerAllWith(const Reply& answer) {
    hub_.SetHandler([answer](const Request&) { return answer; });
  }

  // Resolves as the program does: first the configuration, and then the rest.
  static absl::StatusOr<fs::path> Resolve(const std::string& model = "owner/model",
                                          const Progress& progress = nullptr) {
    RETURN_IF_ERROR(ResolveModel(model, {}).status());
    return ResolveModel(model, {.text = true, .weights = true, .progress = progress});
  }

  // Where each download of the weights began.
  std::vector<int64_t> TakeWeightOffsets() {
    std::vector<int64_t> offsets;
    for (const Request& request : hub_.TakeRequests()) {
      if (request.method == "GET" && request.path.ends_with("/model.safetensors")) {
        offsets.push_back(request.range_start);
      }
    }
    return offsets;
  }

  std::string CachedWeights() const { return Contents(snapshot_ / "model.safetensors"); }

  void LeavePartial(const std::string& etag, const std::string& contents) const {
    home_.Write("hub/models--owner--model/blobs/" + etag + ".incomplete", contents);
  }

  const TempFolder home_;
  const fs::path cache_ = home_.path() / "hub/models--owner--model";
  const fs::path snapshot_ = cache_ / "snapshots" / kCommit;
  MockModel model_ = {
      .commit = kCommit,
      .files = {{"config.json", "config"},
                {"tokenizer.json", "tokenizer"},
                {"tokenizer_config.json", "template"},
                {"model.safetensors", kWeights}},
  };
  MockServer hub_;
};

TEST_F(HubTest, TakesAFolderAsItIsAndExplainsOtherPaths) {
  EXPECT_THAT(Resolve(home_.path()), IsError(StatusCode::kNotFound, "config.json"));
  const fs::path config = home_.Write("config.json", "{}");
  EXPECT_EQ(Resolve(home_.path()).value_or(""), home_.path());
  EXPECT_THAT(Resolve(config), IsError(StatusCode::kInvalidArgument, "is not a folder"));
  for (const char* model :
       {"", "./typo", "/typo", "a/b/c", "typo/", "a--b", "a b", "a/b@", "a/b@../../x", "a/b@/x"}) {
    EXPECT_THAT(Resolve(model), IsError(StatusCode::kNotFound, "there is no folder")) << model;
  }
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
  EXPECT_THAT(Resolve("models/typo"), IsError(StatusCode::kNotFound, "no such folder"));
}

TEST_F(HubTest, WritesTheStandardLayoutAndOnlyWhatIsWanted) {
  EXPECT_EQ(ResolveModel("owner/model", {}).value_or(""), snapshot_);
  EXPECT_THAT(hub_.TakeRequests(), Each(Field(&Request::path, testing::EndsWith("config.json"))));
  std::vector<int64_t> done;
  ASSERT_OK(Resolve("owner/model", [&done](std::string_view task, int64_t bytes, int64_t) {
    if (task == "Downloading model.safetensors") done.push_back(bytes);
  }));
  EXPECT_THAT(done, ElementsAre(0, 26));
  EXPECT_EQ(CachedWeights(), kWeights);
  EXPECT_EQ(read_symlink(snapshot_ / "model.safetensors"), "../../blobs/" + EtagOf(kWeights));
  EXPECT_EQ(Contents(snapshot_ / "tokenizer_config.json"), "template");
  EXPECT_EQ(Contents(cache_ / "refs/main"), kCommit);
  EXPECT_EQ(Contents(cache_ / ".no_exist" / kCommit / "chat_template.jinja"), "");
}

TEST_F(HubTest, ACachedModelCostsOneRequestAndACachedCommitNone) {
  ASSERT_OK(Resolve());
  hub_.TakeRequests();
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  EXPECT_THAT(hub_.TakeRequests(), SizeIs(1));
  EXPECT_EQ(Resolve(std::string("owner/model@") + kCommit).value_or(""), snapshot_);
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubTest, ACacheOfPlainFilesServesWhateverTheHubDoes) {
  home_.Write("hub/models--owner--model/refs/main", kCommit);
  for (const auto& [name, contents] : model_.files) {
    home_.Write(absl::StrFormat("hub/models--owner--model/snapshots/%s/%s", kCommit, name),
                contents);
  }
  for (const Reply& answer : {Reply{.is_silent = true}, Reply{.status = 503}, Reply{.status = 401},
                              Reply{.body = "a captive portal"}}) {
    AnswerAllWith(answer);
    EXPECT_EQ(Resolve().value_or(""), snapshot_);
  }
  EXPECT_FALSE(exists(cache_ / ".no_exist"));
}

TEST_F(HubTest, OfflineMakesNoRequest) {
  ASSERT_OK(Resolve());
  hub_.TakeRequests();
  setenv("HF_HUB_OFFLINE", "True", 1);
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  EXPECT_THAT(Resolve("owner/model@v2"), IsError(StatusCode::kNotFound, "HF_HUB_OFFLINE"));
  remove(cache_ / "blobs" / EtagOf(kWeights));
  EXPECT_THAT(Resolve(), IsError(StatusCode::kNotFound, "lacks model.safetensors"));
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubTest, FollowsABranchAndReusesUnchangedFiles) {
  ASSERT_OK(Resolve());
  model_.commit = kNextCommit;
  model_.files["config.json"] = "new";
  Serve();
  ASSERT_OK_AND_ASSIGN(const fs::path folder, Resolve());
  EXPECT_EQ(Contents(folder / "config.json"), "new");
  EXPECT_EQ(Contents(folder / "model.safetensors"), kWeights);
  EXPECT_EQ(Contents(cache_ / "refs/main"), kNextCommit);
  EXPECT_THAT(TakeWeightOffsets(), SizeIs(1));
}

TEST_F(HubTest, AsksForARevisionOnceAndThenForItsCommit) {
  const TempFolder cache;
  setenv("HF_HUB_CACHE", cache.path().c_str(), 1);
  ASSERT_OK(Resolve("owner/model@refs/pr/1"));
  const std::vector<Request> requests = hub_.TakeRequests();
  EXPECT_EQ(requests[0].path, "/owner/model/resolve/refs%2Fpr%2F1/config.json");
  for (const Request& request : std::span(requests).subspan(1)) {
    EXPECT_THAT(request.path, testing::HasSubstr(kCommit));
  }
  EXPECT_EQ(Contents(cache.path() / "models--owner--model/refs/refs/pr/1"), kCommit);
}

TEST_F(HubTest, FetchesShards) {
  model_.files.erase("model.safetensors");
  model_.files["model.safetensors.index.json"] = R"({"weight_map":{"x":"one","y":"two"}})";
  model_.files["one"] = "first";
  Serve();
  EXPECT_THAT(Resolve(), IsError(StatusCode::kNotFound, "has no two"));
  model_.files["two"] = "second";
  Serve();
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(snapshot_ / "one") + Contents(snapshot_ / "two"), "firstsecond");
  hub_.TakeRequests();
  ASSERT_OK(Resolve());
  EXPECT_THAT(hub_.TakeRequests(), SizeIs(1));
}

TEST_F(HubTest, FetchesAQuantizersSettingsFirstAndWeightsOfAnyName) {
  model_.files.erase("model.safetensors");
  model_.files["gptq_model-4bit-128g.safetensors"] = kWeights;
  model_.files["quantize_config.json"] = "bits";
  model_.files["additional_chat_templates/tool_use.jinja"] = "tools";
  Serve();
  ASSERT_OK(ResolveModel("owner/model", {}));
  EXPECT_EQ(Contents(snapshot_ / "quantize_config.json"), "bits");
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(snapshot_ / "gptq_model-4bit-128g.safetensors"), kWeights);
  EXPECT_EQ(Contents(snapshot_ / "additional_chat_templates/tool_use.jinja"), "tools");
  hub_.TakeRequests();
  ASSERT_OK(Resolve());
  EXPECT_THAT(hub_.TakeRequests(), SizeIs(1));
}

TEST_F(HubTest, FetchesGpt2sTokenizerFilesOnlyInPlaceOfTokenizerJson) {
  model_.files.erase("tokenizer.json");
  Serve();
  EXPECT_THAT(Resolve(), IsError(StatusCode::kNotFound, "no tokenizer.json, nor vocab.json"));
  const auto older = {"vocab.json", "merges.txt", "added_tokens.json"};
  for (const char* name : older) model_.files[name] = name;
  Serve();
  ASSERT_OK(Resolve());
  for (const char* name : older) EXPECT_EQ(Contents(snapshot_ / name), name);
  AnswerAllWith({.status = 503});
  EXPECT_OK(Resolve());

  model_.files["tokenizer.json"] = "tokenizer";
  Serve();
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(snapshot_ / "tokenizer.json"), "tokenizer");
  remove_all(cache_);
  ASSERT_OK(Resolve());
  for (const char* name : older) EXPECT_FALSE(exists(snapshot_ / name)) << name;
}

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
  std::string Pick(const std::string& model) const {
    const absl::StatusOr<fs::path> path = Resolve(model);
    if (!path.ok()) return std::string(WithGgufChoices(path.status(), model).message());
    return Contents(*path).substr(gguf_.size());
  }

  const std::string gguf_ = Contents(FixturePath("gguf/gpt2/model.gguf"));
};

TEST_F(GgufHubTest, ATagPicksOneFileInAnyCase) {
  EXPECT_EQ(Pick("owner/model:q4_k_m"), "m-Q4_K_M.gguf");
  EXPECT_THAT(ListFolder(snapshot_), ElementsAre("m-Q4_K_M.gguf"));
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

TEST_F(HubTest, ExplainsAModelWithoutSafetensors) {
  model_.files.erase("model.safetensors");
  Serve();
  EXPECT_THAT(Resolve(), IsError(StatusCode::kNotFound, "has no weights"));
  model_.files["pytorch_model.bin"] = "pickle";
  Serve();
  EXPECT_THAT(Resolve(), IsError(StatusCode::kInvalidArgument, "pickle (pytorch_model.bin)"));
}

TEST_F(HubTest, ExplainsRefusals) {
  const std::tuple<Reply, StatusCode, const char*> refusals[] = {
      {{401, {{"X-Error-Code", "GatedRepo"}}}, StatusCode::kPermissionDenied, "is gated"},
      {{404, {{"X-Error-Code", "RevisionNotFound"}}}, StatusCode::kNotFound, "no such branch"},
      {{404, {{"X-Error-Code", "RepoNotFound"}}}, StatusCode::kNotFound, "no such model"},
      {{401, {{"X-Error-Message", "Invalid credentials in Authorization header"}}},
       StatusCode::kUnauthenticated,
       "refuses the token"},
      {{404}, StatusCode::kNotFound, "no such model"},
      {{403}, StatusCode::kPermissionDenied, "HTTP 403"},
      {{503}, StatusCode::kUnavailable, "HTTP 503"},
      {{200}, StatusCode::kFailedPrecondition, "check HF_ENDPOINT"},
  };
  for (const auto& [answer, code, message] : refusals) {
    AnswerAllWith(answer);
    EXPECT_THAT(Resolve(), IsError(code, message));
  }
  EXPECT_TRUE(is_empty(home_.path()));
}

TEST_F(HubTest, AFailureIsNotTakenForAnAbsentFile) {
  Serve("tokenizer_config.json", [](const Request&, Reply& reply) { reply.status = 403; });
  EXPECT_THAT(Resolve(), IsError(StatusCode::kPermissionDenied, "HTTP 403"));
  Serve("tokenizer_config.json", [failures = 2](const Request&, Reply& reply) mutable {
    if (failures-- > 0) reply.status = 503;
  });
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(snapshot_ / "tokenizer_config.json"), "template");
}

TEST_F(HubTest, TheServerChoosesNoPathAndFillsNoDisk) {
  for (const char* header : {"ETag", "X-Linked-Etag", "X-Repo-Commit", "X-Linked-Size"}) {
    Serve("", [header](const Request&, Reply& reply) { reply.headers[header] = "../../x"; });
    EXPECT_THAT(Resolve(), IsError(StatusCode::kFailedPrecondition, "\"../../x\"")) << header;
  }
  EXPECT_TRUE(is_empty(home_.path()));
  Serve("", [](const Request&, Reply& reply) {
    reply.headers["X-Linked-Size"] = "4000000000000000000";
  });
  EXPECT_THAT(Resolve(), IsError(StatusCode::kResourceExhausted, "MB free"));
  Serve("", [](const Request&, Reply& reply) { reply.headers["X-Linked-Size"] = "3"; });
  EXPECT_THAT(Resolve(), IsError(StatusCode::kDataLoss, "arrived damaged"));
}

TEST_F(HubTest, SendsTheTokenToTheHubAndNotWhereItRedirects) {
  MockServer store;
  store.SetHandler([](const Request&) { return Reply{.body = kWeights}; });
  Serve("model.safetensors", [&store](const Request&, Reply& reply) {
    reply = {302,
             {{"Location", store.url() + "/signed"},
              {"X-Repo-Commit", kCommit},
              {"X-Linked-Etag", kWeightsSha256},
              {"X-Linked-Size", "26"}}};
  });
  home_.Write("token", "hf_saved\r\n");
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(cache_ / "blobs" / kWeightsSha256), kWeights);
  EXPECT_THAT(hub_.TakeRequests(), Each(Field(&Request::authorization, "Bearer hf_saved")));
  EXPECT_THAT(store.TakeRequests(), ElementsAre(Field(&Request::authorization, "")));

  setenv("HF_TOKEN", "hf_set", 1);
  ASSERT_OK(Resolve());
  EXPECT_THAT(hub_.TakeRequests(), ElementsAre(Field(&Request::authorization, "Bearer hf_set")));
  setenv("HF_TOKEN", "hf_set\r\nOther: header", 1);
  EXPECT_THAT(Resolve(), IsError(StatusCode::kInvalidArgument, "HF_TOKEN must hold only a token"));
}

TEST_F(HubTest, FollowsARenamedModelWithTheToken) {
  setenv("HF_TOKEN", "hf_set", 1);
  Serve("", [](const Request& request, Reply& reply) {
    if (request.path.starts_with("/model/")) reply = {307, {{"Location", "/owner" + request.path}}};
  });
  ASSERT_OK_AND_ASSIGN(const fs::path folder, Resolve("model"));
  EXPECT_EQ(Contents(folder / "model.safetensors"), kWeights);
  EXPECT_THAT(hub_.TakeRequests(), Each(Field(&Request::authorization, "Bearer hf_set")));
}

TEST_F(HubTest, ResumesWithinARun) {
  Serve("model.safetensors", [](const Request&, Reply& reply) {
    reply.headers["Content-Length"] = std::to_string(reply.body.size());
    reply.body = reply.body.substr(0, 5);
  });
  ASSERT_OK(Resolve());
  EXPECT_EQ(CachedWeights(), kWeights);
  EXPECT_THAT(TakeWeightOffsets(), ElementsAre(0, 5, 10, 15, 20, 25));
}

TEST_F(HubTest, HalfAFileIsNeverWholeAndTheNextRunResumes) {
  Serve("model.safetensors", [](const Request& request, Reply& reply) {
    if (request.method == "GET") reply = {.body = std::string(kWeights, 13)};
  });
  EXPECT_THAT(Resolve(), IsError(StatusCode::kUnavailable, "expected 26 bytes, got 13"));
  EXPECT_FALSE(exists(cache_ / "blobs" / EtagOf(kWeights)));
  EXPECT_FALSE(is_symlink(snapshot_ / "model.safetensors"));
  hub_.TakeRequests();
  Serve();
  ASSERT_OK(Resolve());
  EXPECT_EQ(CachedWeights(), kWeights);
  EXPECT_THAT(TakeWeightOffsets(), ElementsAre(13));
}

TEST_F(HubTest, StartsAgainIfTheServerIgnoresTheRange) {
  LeavePartial(EtagOf(kWeights), "abc");
  Serve("model.safetensors", [](const Request&, Reply& reply) {
    reply.status = 200;
    reply.body = kWeights;
  });
  ASSERT_OK(Resolve());
  EXPECT_EQ(CachedWeights(), kWeights);
}

TEST_F(HubTest, ReplacesAnOverlongPartialFileAndACutOffBlob) {
  LeavePartial(EtagOf(kWeights), std::string(100, 'x'));
  home_.Write("hub/models--owner--model/blobs/" + EtagOf(kWeights), "abc");
  ASSERT_OK(Resolve());
  EXPECT_EQ(CachedWeights(), kWeights);
}

TEST_F(HubTest, ChecksTheDigestOfALargeFile) {
  const Edit add_digest = [](const Request&, Reply& reply) {
    reply.headers["X-Linked-Etag"] = kWeightsSha256;
  };
  model_.files["model.safetensors"][7] = '!';
  Serve("model.safetensors", add_digest);
  EXPECT_THAT(Resolve(), IsError(StatusCode::kDataLoss, "expected SHA-256 71c480df"));
  EXPECT_FALSE(exists(cache_ / "blobs" / kWeightsSha256));

  model_.files["model.safetensors"] = kWeights;
  Serve("model.safetensors", add_digest);
  LeavePartial(kWeightsSha256, "junk");
  ASSERT_OK(Resolve());
  EXPECT_EQ(CachedWeights(), kWeights);
  EXPECT_THAT(TakeWeightOffsets(), ElementsAre(0, 4, 0));
}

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
  for (auto& run : runs) run = std::async(std::launch::async, [] { return Resolve(); });
  for (auto& run : runs) EXPECT_OK(run.get());
  EXPECT_EQ(CachedWeights(), kWeights);
  EXPECT_THAT(TakeWeightOffsets(), SizeIs(1));
}

}  // namespace
}  // namespace bitsift
