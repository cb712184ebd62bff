#include "server/hub/download.h"
#include "server/checkpoint/common/model_files.h"
#include "tests/server/hub/hub_testing.h"

namespace bitsift::hub {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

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
    if (request.method == "GET") reply = {200, {{"Content-Length", ""}}, std::string(kWeights, 13)};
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
  EXPECT_THAT(TakeWeightOffsets(), ElementsAre(3));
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
  EXPECT_THAT(TakeWeightOffsets(), ElementsAre(0, 0, 4, 0));
}

TEST_F(HubTest, ASmallFileThatArrivesDamagedIsFetchedAgainOrRefused) {
  const Reply damaged = {.body = "tenplate"};
  Serve("tokenizer_config.json", Fail("GET", damaged));
  EXPECT_THAT(Resolve(), IsError(StatusCode::kDataLoss, "expected Git hash " + EtagOf("template")));
  EXPECT_THAT(checkpoint::ListFolder(cache_ / "blobs"), ElementsAre(EtagOf("config")));
  Serve("tokenizer_config.json", Fail("GET", damaged, 1));
  ASSERT_OK(Resolve());
  EXPECT_EQ(Contents(snapshot_ / "tokenizer_config.json"), "template");
}

TEST_F(HubTest, AnEtagIsOneKindOfHashByItsLengthOrElseOnlyAName) {
  const auto resolve_with = [this](const char* etag) {
    remove_all(cache_);
    Serve("model.safetensors",
          [etag](const Request&, Reply& reply) { reply.headers["ETag"] = etag; });
    return Resolve();
  };
  ASSERT_OK(resolve_with("5f3a-1a"));
  EXPECT_EQ(Contents(cache_ / "blobs/5f3a-1a"), kWeights);
  // By sha1sum, and by Git with SHA-256.
  EXPECT_THAT(resolve_with("32d10c7b8cf96570ca04ce37f2a19d84240d3a89"),
              IsError(StatusCode::kDataLoss, "expected Git hash"));
  EXPECT_THAT(resolve_with("225e9ef30bad19b9cfe9fde965a916ec9a8e48bd64ba2a42a250b4c26d8cb326"),
              IsError(StatusCode::kDataLoss, "expected SHA-256"));
}

TEST_F(HubTest, AnErrorPageDoesNotCostWhatHasCome) {
  LeavePartial(EtagOf(kWeights), "abc");
  Serve("model.safetensors", Fail("GET", {.body = "Please sign in"}, 1));
  ASSERT_OK(Resolve());
  EXPECT_THAT(TakeWeightOffsets(), ElementsAre(3, 3));
}

TEST_F(HubTest, RetriesWhatMayPassWithLongerWaits) {
  for (const char* method : {"HEAD", "GET"}) {
    for (const int status : {408, 429, 500, 502, 503, 504}) {
      remove_all(cache_);
      Serve("model.safetensors", Fail(method, {.status = status}, 5));
      EXPECT_OK(Resolve());
      EXPECT_THAT(waits_, ElementsAre(0.5, 1, 2, 4, 8));
      EXPECT_THAT(warnings_, HasSubstr(absl::StrFormat("HTTP %d; trying again in 8s", status)));
    }
    remove_all(cache_);
    Serve("model.safetensors", Fail(method, {.status = 503}, 6));
    EXPECT_THAT(Resolve(), IsError(StatusCode::kUnavailable, "HTTP 503"));
    Serve("model.safetensors", Fail(method, {.status = 400}, 1));
    EXPECT_THAT(Resolve(), IsError(StatusCode::kUnknown, "HTTP 400"));
  }
}

TEST_F(HubTest, RetriesAStall) {
  setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
  for (const char* method : {"HEAD", "GET"}) {
    remove_all(cache_);
    Serve("model.safetensors", Fail(method, {.is_silent = true}, 1));
    EXPECT_OK(Resolve());
    EXPECT_THAT(waits_, SizeIs(1));
  }
}

TEST_F(HubTest, WaitsAsLongAsTheHubSays) {
  const std::pair<Reply, double> refusals[] = {
      {{429, {{"Retry-After", "7"}}}, 7},
      {{503, {{"Retry-After", "120"}}}, 120},
      {{429, {{"RateLimit", R"("resolvers"; r=0; t=55)"}}}, 55},
      {{429, {{"RateLimit", R"("resolvers";r=10;t=55)"}}}, 0.5},
      {{429, {{"Retry-After", "Wed, 21 Oct 2015 07:28:00 GMT"}}}, 0.5},
      {{429, {{"Retry-After", "-3"}}}, 0.5},
      {{429, {{"Retry-After", "soon"}}}, 0.5},
  };
  for (const char* method : {"HEAD", "GET"}) {
    for (const auto& [refusal, seconds] : refusals) {
      remove_all(cache_);
      Serve("config.json", Fail(method, refusal, 1));
      EXPECT_OK(Resolve());
      EXPECT_THAT(waits_, ElementsAre(seconds));
    }
  }
}

TEST_F(HubTest, GivesUpAtOnceIfTheHubSaysToWaitTooLong) {
  for (const char* backoff : {"601", "9223372036854775807", "Fri, 01 Jan 2100 00:00:00 GMT"}) {
    AnswerAllWith({429, {{"Retry-After", backoff}}});
    EXPECT_THAT(Resolve(), IsError(StatusCode::kUnavailable, "HTTP 429 and asked for a pause of"));
    EXPECT_THAT(waits_, IsEmpty());
  }
}

TEST_F(HubTest, NeedsNoLengthFromAMirror) {
  model_.files["chat_template.jinja"] = "";
  const Edit mirrors[] = {
      [](const Request&, Reply& reply) { reply.headers["Content-Length"] = ""; },
      [](const Request& request, Reply& reply) {
        if (request.method == "HEAD") reply.headers["Content-Length"] = "0";
      },
      [](const Request& request, Reply& reply) {
        if (request.method != "HEAD") return;
        reply.headers.insert({{"Content-Encoding", "gzip"}, {"Content-Length", "4"}});
      },
  };
  for (const Edit& mirror : mirrors) {
    for (const char* partial : {"", "abc", kWeights, "an overlong piece of something else"}) {
      remove_all(cache_);
      LeavePartial(EtagOf(kWeights), partial);
      Serve("", mirror);
      ASSERT_OK(Resolve());
      for (const auto& [name, contents] : model_.files) {
        EXPECT_EQ(Contents(snapshot_ / name), contents);
      }
    }
  }
}

TEST_F(HubTest, NeedsNoLengthFromARedirect) {
  MockServer store;
  store.SetHandler([](const Request& request) {
    return request.method == "GET" ? Reply{.body = kWeights} : Reply{.status = 403};
  });
  for (const char* header : {"X-Linked-Etag", "ETag"}) {
    remove_all(cache_);
    Serve("model.safetensors", [&](const Request&, Reply& reply) {
      reply = {302,
               {{"Location", store.url()}, {"X-Repo-Commit", kCommit}, {header, kWeightsSha256}},
               "Found"};
    });
    ASSERT_OK(Resolve());
    EXPECT_EQ(Contents(cache_ / "blobs" / kWeightsSha256), kWeights);
  }
}

TEST_F(HubTest, AsksForAVeryLargeFileByRange) {
  Serve("model.safetensors", [](const Request& request, Reply& reply) {
    if (!request.range_last || reply.body.size() > 10) reply = {.status = 400};
  });
  ASSERT_OK_AND_ASSIGN(HubSettings settings, HubSettings::FromEnvironment());
  settings.range_bytes = 10;
  HubClient client(settings, "owner/model");
  for (const int size : {26, 0}) {
    const TempFolder folder;
    const RemoteFile file = {"model.safetensors", kCommit, kWeightsSha256, size};
    ASSERT_OK(Download(client, file, folder.path() / "file", nullptr));
    EXPECT_EQ(Contents(folder.path() / "file"), kWeights);
    EXPECT_THAT(TakeWeightOffsets(), ElementsAre(0, 10, 20));
  }
}

}  // namespace
}  // namespace bitsift::hub
