#include "server/hub/client.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/hub/name.h"

namespace bitsift::hub {
namespace {

constexpr const char* kRepoCommit = "x-repo-commit";
// The hub redirects to where a file is stored, and describes the file in the redirect itself.
constexpr const char* kLinkedSize = "x-linked-size";
constexpr const char* kLinkedEtag = "x-linked-etag";

constexpr int kMaxRetries = 5;
constexpr absl::Duration kFirstWait = absl::Milliseconds(500);
// The total backoff for one request. The hub's rate limit counts requests over five minutes.
constexpr absl::Duration kBriefWaits = absl::Seconds(5);
constexpr absl::Duration kFullWaits = absl::Minutes(10);

std::string BareEtag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

absl::Status BadHeader(const char* name, std::string_view value) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "the answer is not a model hub's, as its %s is %s: check HF_ENDPOINT and any proxy", name,
      value.empty() ? "missing" : checkpoint::Quoted(value)));
}

// Whether a redirect has a file's metadata, and so need not be followed. The CDN to which it leads
// knows nothing of commits, but a redirect within the hub, as for a renamed model, has yet to name
// the file.
bool DescribesFile(const HttpResponse& response, const std::string& endpoint) {
  const auto& headers = response.headers;
  if (!headers.contains(kRepoCommit)) return false;
  if (headers.contains(kLinkedEtag) || headers.contains(kLinkedSize)) return true;
  const std::string target = response.Header("location");
  return headers.contains("etag") && target.starts_with("http") &&
         !target.starts_with(endpoint + "/");
}

std::string WithoutPassword(std::string url) {
  const size_t host = url.find("//") + 2;
  const size_t at = url.rfind('@', url.find('/', host));
  return at == std::string::npos ? url : url.erase(host, at + 1 - host);
}

}  // namespace

absl::StatusOr<RemoteFile> ParseFileHeaders(const std::string& name, const HttpResponse& response) {
  RemoteFile file = {
      .name = name,
      .commit = response.Header(kRepoCommit),
      .etag =
          BareEtag(response.Header(response.headers.contains(kLinkedEtag) ? kLinkedEtag : "etag")),
      .size = response.ResourceSize(),
  };
  if (!IsCommit(file.commit)) return BadHeader("X-Repo-Commit", file.commit);
  if (!checkpoint::IsPlainName(file.etag)) return BadHeader("ETag", file.etag);
  const std::string size = response.Header(kLinkedSize);
  if (!size.empty() && (!absl::SimpleAtoi(size, &file.size) || file.size < 0)) {
    return BadHeader("X-Linked-Size", size);
  }
  return file;
}

absl::StatusOr<RepoListing> ParseListing(const std::string& body) {
  const Json answer = ParseJsonObject(body).value_or(Json());
  RepoListing listing = {.commit = GetMember<std::string>(answer, "sha").value_or("")};
  if (!IsCommit(listing.commit)) return BadHeader("commit", listing.commit);
  const Json* files = FindMember(answer, "siblings");
  if (files == nullptr) return BadHeader("list of files", "");
  for (const Json& file : *files) {
    ASSIGN_OR_RETURN(listing.files.emplace_back(), GetMember<std::string>(file, "rfilename"));
  }
  return listing;
}

bool IsTransient(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

HubClient::HubClient(HubSettings settings, std::string repository, Backoff backoff)
    : settings_(std::move(settings)),
      repository_(std::move(repository)),
      hub_(WithoutPassword(settings_.endpoint)),
      backoff_(std::move(backoff)) {}

absl::StatusOr<std::string> HubClient::FindCommit(const std::string& revision,
                                                  const std::string& probe) {
  branch_ = revision;
  if (probe.empty()) {
    ASSIGN_OR_RETURN(const RepoListing listing, List(revision));
    return listing.commit;
  }
  ASSIGN_OR_RETURN(const FileLookup lookup, Find(revision, probe));
  if (lookup.file) return lookup.file->commit;
  absl::StatusOr<const RepoListing*> listing;
  RETURN_IF_ERROR(Retry([&] { return (listing = ListIfPossible(revision)).status(); }));
  if (*listing != nullptr) return (*listing)->commit;
  return absl::NotFoundError("no such model or revision, or it has no " + probe);
}

absl::StatusOr<FileLookup> HubClient::Find(const std::string& revision, const std::string& name) {
  absl::StatusOr<FileLookup> lookup;
  RETURN_IF_ERROR(Retry([&] { return (lookup = FindOnce(revision, name)).status(); }));
  return lookup;
}

absl::StatusOr<RepoListing> HubClient::List(const std::string& revision) {
  if (const auto known = listings_.find(revision); known != listings_.end() && known->second) {
    return *known->second;
  }
  absl::StatusOr<RepoListing> listing;
  RETURN_IF_ERROR(Retry([&] { return (listing = ListOnce(revision)).status(); }));
  return listing;
}

bool HubClient::IsUnlisted(const std::string& commit, const std::string& name) {
  const RepoListing* const listing = ListIfPossible(commit).value_or(nullptr);
  return listing != nullptr && std::ranges::count(listing->files, name) == 0;
}

absl::Status HubClient::Read(const RemoteFile& file, int64_t offset, const ByteSink& sink) {
  ASSIGN_OR_RETURN(HttpRequest request, MakeFileRequest(file.commit, file.name));
  request.total_timeout = {};
  HttpRange range = {.start = offset};
  if (file.size > settings_.range_bytes) {
    range.end = offset + std::min(settings_.range_bytes, file.size - offset);
  } else if (file.size == 0 && IsSha256(file.etag)) {
    range.end = offset + settings_.range_bytes;
  }
  ASSIGN_OR_RETURN(const HttpResponse response, http_.Get(request, range, sink));
  return response.status == 200 || response.status == 206 ? absl::OkStatus()
                                                          : StatusOfResponse(response);
}

absl::Status HubClient::Retry(const std::function<absl::Status()>& attempt) {
  absl::Duration time_left = retry_policy_ == RetryPolicy::kFull ? kFullWaits : kBriefWaits;
  for (int retries = 0;; ++retries) {
    retry_after_ = absl::ZeroDuration();
    absl::Status status = attempt();
    if (!IsTransient(status) || retry_policy_ == RetryPolicy::kSingleTry || retries == kMaxRetries)
      return status;
    // One timeout takes longer than all the waits that kBrief allows.
    if (retry_policy_ == RetryPolicy::kBrief && absl::IsDeadlineExceeded(status)) return status;
    const absl::Duration wait = std::max(kFirstWait * (1 << retries), retry_after_);
    if (wait > time_left) return status;
    time_left -= wait;
    if (backoff_) backoff_(status, wait);
  }
}

absl::StatusOr<FileLookup> HubClient::FindOnce(const std::string& revision,
                                               const std::string& name) {
  ASSIGN_OR_RETURN(const HttpRequest request, MakeFileRequest(revision, name));
  const absl::StatusOr<HttpResponse> response = http_.Head(
      request,
      [this](const HttpResponse& step) { return DescribesFile(step, settings_.endpoint); });
  RETURN_IF_ERROR(WithContext(response.status(), "cannot reach " + hub_));
  const std::string reason = response->Header("x-error-code");
  if (response->status == 404 && reason == "EntryNotFound") {
    const bool names_commit = response->Header(kRepoCommit) == revision;
    return FileLookup{.certainty =
                          names_commit ? NotFoundCertainty::kCertain : NotFoundCertainty::kLikely};
  }
  if (response->status == 404 && reason.empty()) {
    // Some mirrors give a bare 404 for a file that does not exist, and a faulty proxy for any file.
    ASSIGN_OR_RETURN(const RepoListing* listing, ListIfPossible(revision));
    if (listing == nullptr) return FileLookup();
    if (std::ranges::count(listing->files, name) == 0) {
      return FileLookup{.certainty = NotFoundCertainty::kLikely};
    }
    return absl::UnavailableError(
        absl::StrFormat("%s lists %s, but answered HTTP 404 for it", hub_, name));
  }
  if (response->status >= 400) return StatusOfResponse(*response);
  ASSIGN_OR_RETURN(RemoteFile file, ParseFileHeaders(name, *response));
  if (IsCommit(revision) && file.commit != revision) return BadHeader("X-Repo-Commit", file.commit);
  return FileLookup{.file = std::move(file)};
}

absl::StatusOr<RepoListing> HubClient::ListOnce(const std::string& revision) {
  constexpr size_t kMaxListingBytes = size_t{32} << 20;
  const std::string path =
      absl::StrFormat("api/models/%s/revision/%s", repository_, UrlEncode(revision));
  ASSIGN_OR_RETURN(const HttpRequest request, MakeRequest(path, "the model's files"));
  std::string body;
  const absl::StatusOr<HttpResponse> response =
      http_.Get(request, {}, [&body](std::string_view bytes, int64_t /*offset*/, int64_t /*size*/) {
        body += bytes;
        return body.size() <= kMaxListingBytes ? absl::OkStatus()
                                               : Invalid("its list of files does not end");
      });
  RETURN_IF_ERROR(WithContext(response.status(), "cannot reach " + hub_));
  if (response->status != 200) {
    return WithContext(StatusOfResponse(*response), "cannot list the model's files");
  }
  ASSIGN_OR_RETURN(RepoListing listing, ParseListing(body));
  if (IsCommit(revision) && listing.commit != revision) return BadHeader("commit", listing.commit);
  listings_[revision] = listings_[listing.commit] = listing;
  return listing;
}

absl::StatusOr<const RepoListing*> HubClient::ListIfPossible(const std::string& revision) {
  if (!listings_.contains(revision)) {
    // Mirrors are likelier to list a branch than a commit. A listing is kept under both names.
    absl::Status status = ListOnce(branch_.value_or(revision)).status();
    if (IsTransient(status)) return status;
  }
  const std::optional<RepoListing>& listing = listings_[revision];
  return listing ? &*listing : nullptr;
}

absl::StatusOr<HttpRequest> HubClient::MakeFileRequest(const std::string& revision,
                                                       const std::string& name) const {
  const std::string path = absl::StrReplaceAll(UrlEncode(name), {{"%2F", "/"}});
  return MakeRequest(absl::StrFormat("%s/resolve/%s/%s", repository_, UrlEncode(revision), path),
                     name);
}

absl::StatusOr<HttpRequest> HubClient::MakeRequest(const std::string& path,
                                                   const std::string& wanted) const {
  if (is_offline()) {
    return absl::NotFoundError(absl::StrFormat("%s is set, and the cache in %s lacks %s",
                                               settings_.offline_variable, settings_.cache.string(),
                                               wanted));
  }
  RETURN_IF_ERROR(settings_.token.status());
  return HttpRequest{
      .url = settings_.endpoint + "/" + path,
      .bearer_token = *settings_.token,
      .ca_file = settings_.ca_file,
      .ca_folder = settings_.ca_folder,
      .stall_timeout = settings_.stall_timeout,
      .total_timeout = retry_policy_ == RetryPolicy::kSingleTry ? settings_.etag_timeout
                                                                : std::chrono::milliseconds(),
  };
}

absl::Status HubClient::StatusOfResponse(const HttpResponse& refusal) {
  const std::string reason = refusal.Header("x-error-code");
  const std::string message = refusal.Header("x-error-message");
  const std::string no_token =
      settings_.why_no_token.empty() ? "" : " (no token was sent: " + settings_.why_no_token + ")";
  if (reason == "GatedRepo") {
    return absl::PermissionDeniedError(
        absl::StrFormat("the model is gated: ask for access at %s/%s, and set HF_TOKEN to a token "
                        "of that account%s",
                        hub_, repository_, no_token));
  }
  if (reason == "RevisionNotFound") {
    return absl::NotFoundError("the model has no such branch, tag or commit");
  }
  if (message == "Invalid credentials in Authorization header") {
    return absl::UnauthenticatedError(
        absl::StrFormat("%s refuses the token: check HF_TOKEN or the token file", hub_));
  }
  // To keep private models secret, the hub answers 401 for unknown ones too.
  if (reason == "RepoNotFound" || refusal.status == 401) {
    return absl::NotFoundError(absl::StrFormat(
        "%s shows no such model: check the name, or set HF_TOKEN if it is private%s", hub_,
        no_token));
  }
  std::string answer = absl::StrFormat("%s answered HTTP %d%s", hub_, refusal.status,
                                       message.empty() ? "" : " " + checkpoint::Quoted(message));
  if (refusal.status == 403) {
    return absl::PermissionDeniedError(answer + ": check the name, and that HF_TOKEN may read it" +
                                       no_token);
  }
  if (refusal.status == 416) return absl::OutOfRangeError(answer);
  if (refusal.status != 408 && refusal.status != 429 && refusal.status < 500) {
    return absl::UnknownError(answer);
  }
  retry_after_ = refusal.RetryAfter();
  if (retry_after_ > absl::ZeroDuration()) {
    answer += " and asked for a pause of " + absl::FormatDuration(retry_after_);
  }
  return absl::UnavailableError(answer);
}

}  // namespace bitsift::hub
