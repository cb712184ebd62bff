// Asking the hub, or a mirror of it, about one model's files.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/http.h"
#include "server/checkpoint/hub_settings.h"

namespace bitsift {

// A file on the hub. `commit` and `etag` are safe to use in a path.
struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // Names the contents. For a large file it is their SHA-256.
  int64_t size = 0;
};

struct Listing {
  std::string commit;              // Safe to use in a path.
  std::vector<std::string> files;  // As the hub spells them.
};

// What the hub's answers say: to a HEAD request for the file `name`, and to one for the listing.
absl::StatusOr<RemoteFile> ParseFileHeaders(const std::string& name, const HttpResponse& response);
absl::StatusOr<Listing> ParseListing(const std::string& body);

// How long the hub may keep waiting a model that could start from the cache.
inline constexpr std::chrono::milliseconds kQuickAnswer(1000);

// An error says what the user can do about it. Those that may pass are UNAVAILABLE.
class HubClient {
 public:
  HubClient(HubSettings settings, std::string repository)
      : settings_(std::move(settings)), repository_(std::move(repository)) {}

  // The file `name` at `revision`, or nothing if there is none. With a `time_limit` this asks
  // once, and without one it tries again after a failure that may pass.
  absl::StatusOr<std::optional<RemoteFile>> Find(
      const std::string& revision, const std::string& name,
      std::optional<std::chrono::milliseconds> time_limit = std::nullopt) const;

  // All files at `revision`. A mirror may not list them. `time_limit` is as for Find.
  absl::StatusOr<Listing> List(
      const std::string& revision,
      std::optional<std::chrono::milliseconds> time_limit = std::nullopt) const;

  // Makes one try at the contents of `file`, as HttpGet does.
  absl::Status Read(const RemoteFile& file, int64_t offset, const ByteSink& sink) const;

 private:
  absl::StatusOr<std::optional<RemoteFile>> FindOnce(const std::string& revision,
                                                     const std::string& name,
                                                     std::chrono::milliseconds time_limit) const;
  absl::StatusOr<Listing> ListOnce(const std::string& revision,
                                   std::chrono::milliseconds time_limit) const;
  // `wanted` is for the error of a client that is offline.
  absl::StatusOr<HttpRequest> MakeRequest(const std::string& path, const std::string& wanted) const;
  absl::StatusOr<HttpRequest> MakeFileRequest(const std::string& revision,
                                              const std::string& name) const;
  absl::Status Explain(const HttpResponse& refusal) const;

  HubSettings settings_;
  std::string repository_;
};

// Paces the tries at something that may fail for a moment.
class Backoff {
 public:
  // Waits and returns true if `status` may pass and there are tries left.
  bool WaitToRetry(const absl::Status& status);

 private:
  std::chrono::milliseconds wait_{100};
};

}  // namespace bitsift
