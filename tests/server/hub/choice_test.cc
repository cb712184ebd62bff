// Which commit is loaded when the cache holds more than one.
#include <set>

#include "tests/server/hub/hub_testing.h"

namespace bitsift::hub {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class HubChoiceTest : public HubTest {
 protected:
  // A file that starts with "bad" cannot be used.
  HubChoiceTest() {
    examine_ = [this](const Path& folder, const ResolveOptions& wanted) {
      ++examinations_;
      const auto check = [&](bool is_wanted, const char* name) {
        const bool is_bad = is_wanted && Contents(folder / name).starts_with("bad");
        return is_bad ? Invalid("%s is bad", name) : absl::OkStatus();
      };
      ModelFaults faults = {.loading = check(wanted.weights, "model.safetensors"),
                            .chat = check(wanted.text, "tokenizer_config.json")};
      faults.loading.Update(check(wanted.text, "tokenizer.json"));
      faults.loading.Update(check(wanted.text, "generation_config.json"));
      return faults;
    };
  }

  void CommitBad(const char* name) {
    model_.files[name] = "bad";
    Commit();
  }

  // As huggingface_hub does, which moves the ref first.
  void FetchWithPython(const std::string& ref, const std::vector<std::string>& names) {
    WriteInCache("refs/" + ref, model_.commit);
    for (const std::string& name : names) {
      WriteInCache("snapshots/" + model_.commit + "/" + name, model_.files.at(name));
    }
  }

  // Gives no reason with a 404, and `listing_status` in place of a listing unless that is 200.
  void ServeAsAMirror(int listing_status, const std::string& lost_file = "none") {
    Serve("", [=](const Request& request, Reply& reply) {
      if (reply.status == 404 || request.path.ends_with(lost_file)) reply = {.status = 404};
      if (request.path.starts_with("/api/")) reply.status = listing_status;
    });
  }

  Path Chosen(const std::string& model = "owner/model") { return Resolve(model).value_or(""); }

  Path ChosenOffline(const std::string& model = "owner/model") {
    setenv("HF_HUB_OFFLINE", "1", 1);
    Path chosen = Chosen(model);
    unsetenv("HF_HUB_OFFLINE");
    return chosen;
  }

  std::string Main() const { return Contents(cache_ / "refs/main"); }

  const std::vector<std::string> needed_ = {"config.json", "tokenizer.json", "model.safetensors"};
  int examinations_ = 0;
};

TEST_F(HubChoiceTest, AFaultyCommitDisplacesNoGoodOneWhoeverMovesTheRef) {
  const MockModel first = model_;
  for (const std::string name : {"tokenizer.json", "tokenizer_config.json", "model.safetensors"}) {
    remove_all(cache_);
    model_ = first;
    Serve();
    ASSERT_OK(Resolve());
    CommitBad(name.c_str());
    EXPECT_EQ(Chosen(), snapshot_);
    EXPECT_THAT(warnings_, HasSubstr(name + " is bad"));
    EXPECT_EQ(Main(), kCommit);
    EXPECT_EQ(ChosenOffline(), snapshot_);
    EXPECT_EQ(Chosen(std::string("owner/model@") + kNextCommit), next_snapshot_);

    WriteInCache("refs/main", kNextCommit);
    EXPECT_EQ(Chosen(), snapshot_);
    EXPECT_EQ(ChosenOffline(), snapshot_);
    EXPECT_THAT(warnings_, HasSubstr(name + " is bad"));
  }
}

TEST_F(HubChoiceTest, ACommandThatReadsNoTextLeavesTheRefOnTheGoodTokenizer) {
  ASSERT_OK(Resolve());
  CommitBad("tokenizer.json");
  ASSERT_EQ(Chosen(), snapshot_);
  ResolveOptions options = Options();
  options.text = false;
  EXPECT_EQ(ResolveModel("owner/model", options).value_or(""), next_snapshot_);
  EXPECT_EQ(Main(), kCommit);
}

TEST_F(HubChoiceTest, ACommitThatCannotChatDisplacesOneThatCannotLoad) {
  model_.files["model.safetensors"] = "bad";
  Serve();
  ASSERT_OK(Resolve());
  model_.files["model.safetensors"] = kWeights;
  CommitBad("tokenizer_config.json");
  EXPECT_EQ(Chosen(), next_snapshot_);
  EXPECT_EQ(Main(), kNextCommit);
}

TEST_F(HubChoiceTest, AFaultyFileThatCompletesASnapshotIsNoticedAtOnce) {
  ASSERT_OK(Resolve());
  CommitBad("generation_config.json");
  FetchWithPython("main", needed_);
  FetchWithPython("main", {"tokenizer_config.json"});
  EXPECT_EQ(Chosen(), snapshot_);
  EXPECT_THAT(warnings_, HasSubstr("generation_config.json is bad"));
}

TEST_F(HubChoiceTest, ExaminesOnlyWhenThereIsAChoice) {
  ASSERT_OK(Resolve());
  ASSERT_OK(Resolve());
  EXPECT_EQ(examinations_, 0);
  Commit();
  ASSERT_EQ(Chosen(), next_snapshot_);
  EXPECT_EQ(examinations_, 1);
  ASSERT_EQ(Chosen(), next_snapshot_);
  EXPECT_EQ(examinations_, 2);
}

TEST_F(HubChoiceTest, AnUnconfirmed404DropsNoFileThatTheCachedCommitHas) {
  ASSERT_OK(Resolve());
  Commit();
  for (const int listing_status : {404, 403, 429, 503}) {
    ServeAsAMirror(listing_status, "tokenizer_config.json");
    EXPECT_EQ(Chosen(), snapshot_) << listing_status;
    EXPECT_THAT(warnings_, HasSubstr("using the cached commit"));
    EXPECT_EQ(Main(), kCommit);
  }
  ServeAsAMirror(404);
  EXPECT_EQ(Chosen(), next_snapshot_);
  EXPECT_EQ(warnings_, "");
}

TEST_F(HubChoiceTest, AListingThatFailsForNowIsRetriedAndConfirmsNothing) {
  for (const char* lost_file : {"tokenizer_config.json", "/main/config.json"}) {
    ServeAsAMirror(429, lost_file);
    EXPECT_THAT(Resolve(), IsError(StatusCode::kUnavailable, "cannot list"));
    EXPECT_THAT(waits_, ElementsAre(0.5, 1, 2, 4, 8));
  }
}

TEST_F(HubChoiceTest, AFileThatAMirrorNoLongerListsIsGoneWithNoWarning) {
  ServeAsAMirror(200);
  ASSERT_OK(Resolve());
  model_.files.erase("tokenizer_config.json");
  Commit();
  ServeAsAMirror(200);
  for (int start = 0; start < 2; ++start) {
    EXPECT_EQ(Chosen(), next_snapshot_);
    EXPECT_EQ(warnings_, "");
  }
  EXPECT_EQ(ChosenOffline(), next_snapshot_);
  EXPECT_EQ(warnings_, "");
}

TEST_F(HubChoiceTest, ASnapshotThatPythonLeftWithoutAnOptionalFileWaitsToBeCompleted) {
  ASSERT_OK(Resolve());
  Commit();
  FetchWithPython("main", needed_);
  EXPECT_EQ(ChosenOffline(), snapshot_);
  EXPECT_THAT(warnings_, HasSubstr("lacks tokenizer_config.json"));
  ServeAsAMirror(404, "tokenizer_config.json");
  EXPECT_EQ(Chosen(), snapshot_);
  EXPECT_EQ(ChosenOffline(), snapshot_);
  Serve();
  EXPECT_EQ(Chosen(), next_snapshot_);
  EXPECT_EQ(ChosenOffline(), next_snapshot_);
  EXPECT_EQ(warnings_, "");
}

TEST_F(HubChoiceTest, OnlyMainFallsBackToASnapshotThatNoRefNames) {
  ASSERT_OK(Resolve(std::string("owner/model@") + kCommit));
  Commit();
  FetchWithPython("v2", {"config.json"});
  EXPECT_EQ(ChosenOffline("owner/model@v2"), "");
  AnswerAllWith({.status = 503});
  EXPECT_THAT(Resolve("owner/model@v2"), IsError(StatusCode::kUnavailable, "HTTP 503"));
}

TEST_F(HubChoiceTest, ASnapshotThatNoRefNamesShortensNoWait) {
  ASSERT_OK(Resolve(std::string("owner/model@") + kCommit));
  Commit();
  FetchWithPython("main", {"config.json"});
  Serve("", [failed = std::set<std::string>()](const Request& request, Reply& reply) mutable {
    const bool is_slow =
        request.path.ends_with("/main/config.json") || request.path.ends_with("/model.safetensors");
    if (is_slow && failed.insert(request.path).second) reply = {429, {{"Retry-After", "60"}}};
  });
  EXPECT_EQ(Chosen(), next_snapshot_);
  EXPECT_THAT(waits_, ElementsAre(60, 60));
}

}  // namespace
}  // namespace bitsift::hub
