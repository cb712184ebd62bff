#include "server/hub/hub.h"

#include <span>

#include "tests/server/hub/hub_testing.h"

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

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
  EXPECT_THAT(hub_.TakeRequests(), Each(Field(&Request::path, EndsWith("config.json"))));
  std::vector<int64_t> done;
  ASSERT_OK(Resolve("owner/model", [&done](std::string_view task, int64_t bytes, int64_t) {
    if (task == "Downloading model.safetensors") done.push_back(bytes);
  }));
  EXPECT_THAT(done, ElementsAre(0, 26));
  EXPECT_EQ(CachedWeights(), kWeights);
  EXPECT_EQ(read_symlink(snapshot_ / "model.safetensors"),
            "../../blobs/e85d5b45283ac8eee1a921bba21554484a4d7de8");
  EXPECT_EQ(Contents(snapshot_ / "tokenizer_config.json"), "template");
  EXPECT_EQ(Contents(cache_ / "refs/main"), kCommit);
  EXPECT_EQ(Contents(cache_ / ".no_exist" / kCommit / "chat_template.jinja"), "");
  EXPECT_EQ(logged_commit_, std::string("owner/model@") + kCommit);
  EXPECT_EQ(warnings_, "");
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
    EXPECT_THAT(warnings_, HasSubstr(std::string("using the cached commit ") + kCommit));
    EXPECT_THAT(hub_.TakeRequests(), SizeIs(1));
  }
  EXPECT_FALSE(exists(cache_ / ".no_exist"));
}

TEST_F(HubTest, OfflineMakesNoRequest) {
  ASSERT_OK(Resolve());
  hub_.TakeRequests();
  setenv("HF_HUB_OFFLINE", "True", 1);
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  EXPECT_EQ(warnings_, "");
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
    EXPECT_THAT(request.path, HasSubstr(kCommit));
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

TEST_F(HubTest, FetchesTiktokenModelOnlyInPlaceOfTokenizerJson) {
  model_.files["tiktoken.model"] = "ranks";
  Serve();
  ASSERT_OK(Resolve());
  EXPECT_FALSE(exists(snapshot_ / "tiktoken.model"));
  remove_all(cache_);
  model_.files.erase("tokenizer.json");
  Serve();
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(snapshot_ / "tiktoken.model"), "ranks");
  AnswerAllWith({.status = 503});
  EXPECT_OK(Resolve());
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

  // As if another program had fetched only the older files.
  remove_all(cache_ / ".no_exist");
  model_.files["tokenizer.json"] = "tokenizer";
  Serve();
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(snapshot_ / "tokenizer.json"), "tokenizer");
  remove_all(cache_);
  ASSERT_OK(Resolve());
  for (const char* name : older) EXPECT_FALSE(exists(snapshot_ / name)) << name;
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
  EXPECT_THAT(Resolve(), IsError(StatusCode::kUnavailable, "expected 3 bytes"));
  Serve("", [](const Request&, Reply& reply) {
    reply.headers["X-Linked-Size"] = "3";
    reply.headers["Content-Length"] = "";
  });
  EXPECT_THAT(Resolve(), IsError(StatusCode::kDataLoss, "arrived damaged"));
}

TEST_F(HubTest, ABare404IsNotRemembered) {
  // A mirror that gives no reasons, lists no files, and for now lacks one.
  Serve("", [](const Request& request, Reply& reply) {
    if (reply.status == 404 || request.path.starts_with("/api/") ||
        request.path.ends_with("tokenizer_config.json")) {
      reply = {.status = 404};
    }
  });
  ASSERT_OK(Resolve());
  EXPECT_FALSE(exists(cache_ / ".no_exist"));
  Serve();
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(snapshot_ / "tokenizer_config.json"), "template");
}

TEST_F(HubTest, OneListingStandsForTheBare404sOfAnEarlierStart) {
  Serve("", [](const Request& /*request*/, Reply& reply) {
    if (reply.status == 404) reply = {.status = 404};
  });
  ASSERT_OK(Resolve());
  hub_.TakeRequests();
  ASSERT_OK(Resolve());
  EXPECT_EQ(hub_.TakeRequests().size(), 2);
  EXPECT_EQ(warnings_, "");
}

TEST_F(HubTest, ABare404ForAListedFileIsAFailure) {
  Serve("tokenizer_config.json", Fail("HEAD", {.status = 404}));
  EXPECT_THAT(Resolve(), IsError(StatusCode::kUnavailable, "lists tokenizer_config.json, but"));
  Serve("tokenizer_config.json", Fail("HEAD", {.status = 404}, 1));
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(snapshot_ / "tokenizer_config.json"), "template");
}

TEST_F(HubTest, AFailedUpdateLeavesTheRefAndServesTheOlderCommit) {
  for (const char* file : {"/config.json", "/tokenizer_config.json", "/model.safetensors"}) {
    for (const Edit& fault : {Fail("HEAD", {.status = 429}), Fail("GET", {.status = 403}),
                              Fail("GET", {429, {{"Retry-After", "60"}}}),
                              Fail("GET", {200, {{"Content-Length", ""}}, "junk"})}) {
      const MockModel first = model_;
      remove_all(cache_);
      Serve();
      ASSERT_OK(Resolve());
      Commit();
      Serve(file, fault);
      EXPECT_EQ(Resolve().value_or(""), snapshot_);
      EXPECT_EQ(logged_commit_, std::string("owner/model@") + kCommit);
      EXPECT_THAT(warnings_, HasSubstr("using the cached commit"));
      EXPECT_THAT(waits_, Each(testing::Le(2)));
      EXPECT_EQ(Contents(cache_ / "refs/main"), kCommit);

      Serve();
      EXPECT_EQ(Resolve().value_or(""), next_snapshot_);
      EXPECT_EQ(Contents(cache_ / "refs/main"), kNextCommit);
      model_ = first;
    }
  }
}

TEST_F(HubTest, AnUpdateOutlastsOne429ButNotAStall) {
  ASSERT_OK(Resolve());
  Commit();
  setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
  Serve("model.safetensors", Fail("GET", {.is_silent = true}, 1));
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  Serve("model.safetensors", Fail("GET", {.status = 429}, 1));
  EXPECT_EQ(Resolve().value_or(""), next_snapshot_);
}

TEST_F(HubTest, ACommitThatCannotRunCostsNoWeightsAndLeavesTheOlderOne) {
  ResolveOptions options = Options();
  options.check = [](const fs::path& folder) {
    return Contents(folder / "config.json") == "config" ? absl::OkStatus() : Invalid("too new");
  };
  ASSERT_OK(ResolveModel("owner/model", options));
  Commit();
  hub_.TakeRequests();
  EXPECT_EQ(ResolveModel("owner/model", options).value_or(""), snapshot_);
  EXPECT_THAT(warnings_, HasSubstr("too new"));
  EXPECT_THAT(ResolveModel(std::string("owner/model@") + kNextCommit, options),
              IsError(kInvalid, "too new"));
  EXPECT_THAT(TakeWeightOffsets(), IsEmpty());
}

TEST_F(HubTest, FetchingPartOfACommitLeavesTheRefOnTheWholeOne) {
  ASSERT_OK(Resolve());
  Commit();
  EXPECT_EQ(ResolveModel("owner/model", {}).value_or(""), next_snapshot_);
  EXPECT_EQ(ResolveModel("owner/model", {.weights = true}).value_or(""), next_snapshot_);
  EXPECT_EQ(Contents(cache_ / "refs/main"), kCommit);
}

// huggingface_hub moves the ref with the first file of a commit.
TEST_F(HubTest, FindsTheWholeSnapshotThatARefHasLeft) {
  ASSERT_OK(Resolve());
  Commit();
  WriteInCache(absl::StrFormat("snapshots/%s/config.json", kNextCommit), "config 2");
  WriteInCache("refs/main", kNextCommit);
  const fs::path oldest = cache_ / "snapshots" / std::string(40, '0');
  copy(snapshot_, oldest);
  last_write_time(oldest, last_write_time(snapshot_) - std::chrono::hours(1));
  AnswerAllWith({.status = 503});
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(Resolve().value_or(""), snapshot_);
  EXPECT_THAT(warnings_, HasSubstr("may not be the newest of main"));

  // Another branch may be another model altogether.
  EXPECT_THAT(Resolve("owner/model@v2"), IsError(StatusCode::kNotFound, "lacks"));
  EXPECT_THAT(Resolve(std::string("owner/model@") + kNextCommit),
              IsError(StatusCode::kNotFound, "lacks"));
  remove_all(oldest);
  WriteInCache("refs/refs/pr/1", kCommit);
  EXPECT_THAT(Resolve(), IsError(StatusCode::kNotFound, "lacks tokenizer.json"));
}

}  // namespace
}  // namespace bitsift::hub
