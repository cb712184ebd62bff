// The client for one model's repository on the Hugging Face Hub, or on a mirror of it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/hub/http.h"
#include "server/hub/settings.h"

namespace bitsift::hub {

// A file on the hub. `commit` and `etag` are safe to use in a path.
struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // Names the contents: their Git hash, or for a large file their SHA-256.
  int64_t size = 0;  // 0 if the hub does not tell it.
};

// How far a 404 can be trusted.
enum class NotFoundCertainty {
  kUnconfirmed,  // A bare 404, which any proxy could have given.
  kLikely,       // The listing lacks the file too, or the hub denies it without naming the commit.
  kCertain,      // The hub itself says that this commit has no such file.
};

struct FileLookup {
  std::optional<RemoteFile> file;
  NotFoundCertainty certainty = NotFoundCertainty::kUnconfirmed;  // If there is no file.
};

struct RepoListing {
  std::string commit;              // Safe to use in a path.
  std::vector<std::string> files;  // As the hub spells them.
};

// Parse the hub's responses: to a HEAD request for the file `name`, and to a request for the
// listing.
absl::StatusOr<RemoteFile> ParseFileHeaders(const std::string& name, const HttpResponse& response);
absl::StatusOr<RepoListing> ParseListing(const std::string& body);

// Whether a retry may succeed.
bool IsTransient(const absl::Status& status);

// How long a hub that fails or is slow may hold up the start.
enum class RetryPolicy {
  kSingleTry,  // One quick try: the cache most likely has all that is needed.
  kBrief,      // Seconds of retries: an older commit can serve.
  kFull,       // Nothing else can serve.
};

// An error says what the user can do about it. Not thread-safe.
class HubClient {
 public:
  // Waits between a failure and the retry.
  using Backoff = std::function<void(const absl::Status& failure, absl::Duration wait)>;

  HubClient(HubSettings settings, std::string repository, Backoff backoff = nullptr);

  const HubSettings& settings() const { return settings_; }
  bool is_offline() const { return !settings_.offline_variable.empty(); }
  RetryPolicy retry_policy() const { return retry_policy_; }
  void set_retry_policy(RetryPolicy retry_policy) { retry_policy_ = retry_policy; }

  // The commit that `revision` stands for. Asks about the file `probe` first if one is given, since
  // a mirror may not list files.
  absl::StatusOr<std::string> FindCommit(const std::string& revision, const std::string& probe);
  absl::StatusOr<FileLookup> Find(const std::string& revision, const std::string& name);
  absl::StatusOr<RepoListing> List(const std::string& revision);
  // Whether the hub lists the commit's files, and not this one. One request answers for all files.
  bool IsUnlisted(const std::string& commit, const std::string& name);

  // Makes one try at the contents of `file` from `offset` on, as HttpSession::Get does. Asks for
  // only the next range of a very large file. An offset at the end is OUT_OF_RANGE.
  absl::Status Read(const RemoteFile& file, int64_t offset, const ByteSink& sink);

  // Calls `attempt`, which makes requests with this client, until it succeeds or fails for good, or
  // the retry policy gives up.
  absl::Status Retry(const std::function<absl::Status()>& attempt);

 private:
  absl::StatusOr<FileLookup> FindOnce(const std::string& revision, const std::string& name);
  absl::StatusOr<RepoListing> ListOnce(const std::string& revision);
  // Null for a mirror that does not list files, which is asked only once. Only a transient failure
  // is an error.
  absl::StatusOr<const RepoListing*> ListIfPossible(const std::string& revision);
  // `wanted` names the resource in the error that an offline client gives.
  absl::StatusOr<HttpRequest> MakeRequest(const std::string& path, const std::string& wanted) const;
  absl::StatusOr<HttpRequest> MakeFileRequest(const std::string& revision,
                                              const std::string& name) const;
  // The error for a response that is no success. Also sets `retry_after_` from the response.
  absl::Status StatusOfResponse(const HttpResponse& refusal);

  const HubSettings settings_;
  const std::string repository_;
  const std::string hub_;  // The endpoint for messages, without any password.
  const Backoff backoff_;
  HttpSession http_;
  RetryPolicy retry_policy_ = RetryPolicy::kFull;
  absl::Duration retry_after_;
  std::optional<std::string> branch_;  // The revision that FindCommit was given.
  std::map<std::string, std::optional<RepoListing>> listings_;  // By revision; empty if not listed.
};

}  // namespace bitsift::hub
