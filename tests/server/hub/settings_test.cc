#include "server/hub/settings.h"

#include "tests/server/hub/hub_testing.h"

namespace bitsift::hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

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

TEST_F(HubTest, SendsNoTokenWhereAMirrorRedirectsEveryRequest) {
  MockServer mirror;
  mirror.SetHandler([this](const Request& request) {
    return Reply{308, {{"Location", hub_.url() + request.path}}};
  });
  setenv("HF_ENDPOINT", mirror.url().c_str(), 1);
  setenv("HF_TOKEN", "hf_set", 1);
  ASSERT_OK(Resolve());
  EXPECT_THAT(mirror.TakeRequests(), Each(Field(&Request::authorization, "Bearer hf_set")));
  EXPECT_THAT(hub_.TakeRequests(), Each(Field(&Request::authorization, "")));
}

TEST_F(HubTest, ChoosesTheTokenAsHuggingfaceHubDoes) {
  ASSERT_OK(Resolve());
  const auto sent = [this] {
    EXPECT_OK(Resolve());
    return hub_.TakeRequests().back().authorization;
  };
  EXPECT_EQ(sent(), "");
  home_.Write("token", "\uFEFFhf_saved \r\n\r\n");
  EXPECT_EQ(sent(), "Bearer hf_saved");
  setenv("HF_TOKEN_PATH", home_.Write("other", "hf_other").c_str(), 1);
  EXPECT_EQ(sent(), "Bearer hf_other");
  setenv("HF_TOKEN", "", 1);
  setenv("HUGGING_FACE_HUB_TOKEN", "hf_older\n", 1);
  EXPECT_EQ(sent(), "Bearer hf_older");
  setenv("HF_TOKEN", "hf_set", 1);
  EXPECT_EQ(sent(), "Bearer hf_set");
  setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "yes", 1);
  EXPECT_EQ(sent(), "");
  EXPECT_THAT(Resolve("owner/private"), IsError(StatusCode::kNotFound, "IMPLICIT_TOKEN is set"));
}

TEST_F(HubTest, ABadTokenIsExplainedAndStopsNoCachedModel) {
  ASSERT_OK(Resolve());
  hub_.TakeRequests();
  home_.Write("token", std::string_view("\xFF\xFEh\0f\0", 6));
  EXPECT_THAT(Resolve("owner/other"), IsError(kInvalid, "UTF-16"));
  setenv("HF_TOKEN", "hf_set\r\nOther: header", 1);
  EXPECT_THAT(Resolve("owner/other"), IsError(kInvalid, "HF_TOKEN must hold only a token"));
  EXPECT_OK(Resolve());
  EXPECT_THAT(warnings_, HasSubstr("HF_TOKEN must hold only a token"));
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubTest, ATokenFileThatCannotBeReadStopsOnlyPrivateModels) {
  create_directory(home_.path() / "token");
  EXPECT_OK(Resolve());
  EXPECT_THAT(Resolve("owner/private"),
              IsError(StatusCode::kNotFound, "no token was sent: cannot read"));
}

TEST_F(HubTest, AMessageHasNoPasswordOfTheEndpoint) {
  setenv("HF_ENDPOINT", std::string(hub_.url()).insert(7, "me:secret@").c_str(), 1);
  EXPECT_THAT(Resolve("owner/other"), IsError(StatusCode::kNotFound, hub_.url() + " shows no"));
}

TEST_F(HubTest, FindsTheCacheAsHuggingfaceHubDoes) {
  const auto cache = [](const char* name, const char* value) {
    setenv(name, value, 1);
    return HubSettings::FromEnvironment().value().cache;
  };
  EXPECT_EQ(cache("HF_HOME", "/a"), "/a/hub");
  EXPECT_EQ(cache("HUGGINGFACE_HUB_CACHE", "/b"), "/b");
  EXPECT_EQ(cache("HF_HUB_CACHE", "/c"), "/c");
  EXPECT_EQ(cache("HF_HUB_CACHE", "$HF_HOME/x${HF_HOME}y"), "/a/x/ay");
  EXPECT_EQ(cache("HF_HUB_CACHE", "/$HF_HOMELESS/${HF_HOME/${}/$"),
            "/$HF_HOMELESS/${HF_HOME/${}/$");
  EXPECT_EQ(cache("HF_HUB_CACHE", "/$HF_HUB_CACHE"), "//$HF_HUB_CACHE");
  const fs::path home = cache("HF_HUB_CACHE", "~");
  EXPECT_TRUE(home.is_absolute());
  EXPECT_EQ(cache("HF_HUB_CACHE", "~/d"), home / "d");
}

TEST_F(HubTest, TransformersOfflineCountsUnlessTheNewerVariableIsSet) {
  setenv("TRANSFORMERS_OFFLINE", "1", 1);
  EXPECT_THAT(Resolve(), IsError(StatusCode::kNotFound, "TRANSFORMERS_OFFLINE is set"));
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
  setenv("HF_HUB_OFFLINE", "0", 1);
  EXPECT_OK(Resolve());
}

TEST_F(HubTest, BoundsTheWaitOfACachedModel) {
  for (const auto& [value, milliseconds] : {std::pair{"", 1000},
                                            {"0", 1000},
                                            {"5", 5000},
                                            {"2.5", 2500},
                                            {"1e-9", 1},
                                            {"1500000000", 10000}}) {
    setenv("HF_HUB_ETAG_TIMEOUT", value, 1);
    EXPECT_EQ(HubSettings::FromEnvironment().value().etag_timeout.count(), milliseconds);
  }
  setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.25", 1);
  EXPECT_EQ(HubSettings::FromEnvironment().value().stall_timeout.count(), 1);
  EXPECT_OK(Resolve());
  for (const char* value : {"5s", "nan", "-0.5"}) {
    setenv("HF_HUB_ETAG_TIMEOUT", value, 1);
    EXPECT_THAT(Resolve(), IsError(kInvalid, "HF_HUB_ETAG_TIMEOUT must be a number of seconds"));
  }
}

}  // namespace
}  // namespace bitsift::hub
