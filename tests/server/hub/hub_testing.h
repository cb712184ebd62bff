// An empty cache and a mock hub with one model, which the environment points to.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "base/files.h"
#include "server/hub/hub.h"
#include "tests/server/hub/mock_hub.h"
#include "tests/testing.h"

namespace bitsift::hub {

class HubTest : public ::testing::Test {
 protected:
  using Path = std::filesystem::path;
  using Reply = MockServer::Reply;
  using Request = MockServer::Request;
  // Changes the answer to a request.
  using Edit = std::function<void(const Request&, Reply&)>;

  static constexpr const char* kCommit = "0123456789012345678901234567890123456789";
  static constexpr const char* kNextCommit = "abcdefabcdefabcdefabcdefabcdefabcdefabcd";
  static constexpr const char* kWeights = "abcdefghijklmnopqrstuvwxyz";
  static constexpr const char* kWeightsSha256 =
      "71c480df93d6ae2f1efad1447c66c9525e316218cf51fc8d9ed832f2daf18b73";

  HubTest() {
    ClearVariables();
    setenv("HF_HOME", home_.path().c_str(), 1);
    setenv("HF_ENDPOINT", (hub_.url() + "/").c_str(), 1);
    setenv("no_proxy", "*", 1);
    Serve();
  }

  ~HubTest() override { ClearVariables(); }

  static void ClearVariables() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
          "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN",
          "HF_HUB_DISABLE_SYMLINKS", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"}) {
      unsetenv(name);
    }
  }

  static std::string Contents(const Path& path) { return ReadFile(path).value_or("(unreadable)"); }

  // Publishes `model_`, with `edit` applied to answers about files whose name ends in `suffix`.
  void Serve(const std::string& suffix = "", const Edit& edit = nullptr) {
    hub_.SetHandler([model = model_, suffix, edit](const Request& request) {
      Reply reply = model.Serve(request);
      if (edit && request.path.ends_with(suffix)) edit(request, reply);
      return reply;
    });
  }

  // Gives `answer` to the first `times` requests with this method.
  static Edit Fail(const std::string& method, const Reply& answer, int times = 1000) {
    return [=](const Request& request, Reply& reply) mutable {
      if (request.method == method && times-- > 0) reply = answer;
    };
  }

  void AnswerAllWith(const Reply& answer) {
    hub_.SetHandler([answer](const Request&) { return answer; });
  }

  // Makes a commit that changes every file.
  void Commit() {
    model_.commit = kNextCommit;
    for (auto& [name, contents] : model_.files) contents += " 2";
    Serve();
  }

  // Wants the whole model, notes what the user is told, and does not really wait.
  ResolveOptions Options() {
    return {
        .text = true,
        .weights = true,
        .examine = examine_,
        .log = {.commit = [this](const std::string& commit) { logged_commit_ = commit; },
                .warning = [this](const std::string& warning) { warnings_ += warning + "\n"; }},
        .sleep = [this](absl::Duration wait) { waits_.push_back(absl::ToDoubleSeconds(wait)); },
    };
  }

  absl::StatusOr<Path> Resolve(const std::string& model = "owner/model",
                               const Progress& progress = nullptr) {
    logged_commit_.clear();
    warnings_.clear();
    waits_.clear();
    ResolveOptions options = Options();
    options.progress = progress;
    return ResolveModel(model, options);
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

  Path WriteInCache(const std::string& name, const std::string& contents) const {
    return home_.Write("hub/models--owner--model/" + name, contents);
  }

  void LeavePartial(const std::string& etag, const std::string& contents) const {
    WriteInCache("blobs/" + etag + ".incomplete", contents);
  }

  const TempFolder home_;
  const Path cache_ = home_.path() / "hub/models--owner--model";
  const Path snapshot_ = cache_ / "snapshots" / kCommit;
  const Path next_snapshot_ = cache_ / "snapshots" / kNextCommit;
  MockModel model_ = {
      .commit = kCommit,
      .files = {{"config.json", "config"},
                {"tokenizer.json", "tokenizer"},
                {"tokenizer_config.json", "template"},
                {"model.safetensors", kWeights}},
  };
  MockServer hub_;
  decltype(ResolveOptions::examine) examine_;
  // Of the last Resolve().
  std::string logged_commit_;
  std::string warnings_;
  std::vector<double> waits_;  // In seconds.
};

}  // namespace bitsift::hub
