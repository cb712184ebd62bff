// Asking the hub, or a mirror of it, about one model's files.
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

namespace bitsift {

// A file on the hub. `commit` and `etag` are safe to use in a path.
struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // Names the contents: their Git hash, or for a large file their SHA-256.
  int64_t size = 0;  // 0 if the hub does not tell it.
};

// How far a 404 can be trusted.
enum class NotFoundCertainty {
  kUnconfirmed,  // Any proxy can answer so.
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

// What the hub's answers say: to a HEAD request for the file `name`, and to one for the listing.
absl::StatusOr<RemoteFile> ParseFileHeaders(const std::string& name, const HttpResponse& response);
absl::StatusOr<RepoListing> ParseListing(const std::string& body);

// Whether another try may succeed.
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
  // Passes the time between a failure and the next try.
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

  // Makes one try at the contents of `file` from `offset` on, as HttpSession::Get does. Asks for
  // only the next range of a very large file. An offset at the end is OUT_OF_RANGE.
  absl::Status Read(const RemoteFile& file, int64_t offset, const ByteSink& sink);

  // Calls `attempt`, which makes requests with this client, until it gives a result that no retry
  // would change, or patience runs out.
  absl::Status Retry(const std::function<absl::Status()>& attempt);

 private:
  absl::StatusOr<FileLookup> FindOnce(const std::string& revision, const std::string& name);
  absl::StatusOr<RepoListing> ListOnce(const std::string& revision);
  // Null for a mirror that does not list files, which is asked only once. An error may pass.
  absl::StatusOr<const RepoListing*> ListIfPossible(const std::string& revision);
  // `wanted` is for the error of a client that is offline.
  absl::StatusOr<HttpRequest> MakeRequest(const std::string& path, const std::string& wanted) const;
  absl::StatusOr<HttpRequest> MakeFileRequest(const std::string& revision,
                                              const std::string& name) const;
  // Also notes how long the refusal says to wait.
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

}  // namespace bitsift
