#include "server/checkpoint/hub_client.h"

#include <nlohmann/json.hpp>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "base/status.h"
#include "server/checkpoint/hub_name.h"
#include "server/checkpoint/model_files.h"

namespace bitsift {
namespace {

// For a large file the hub redirects to a store, and describes the file in the redirect itself.
constexpr const char* kLinkedSize = "x-linked-size";
constexpr const char* kLinkedEtag = "x-linked-etag";

std::string EitherHeader(const HttpResponse& response, const char* first, const char* second) {
  return response.Header(response.headers.contains(first) ? first : second);
}

std::string BareEtag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

absl::Status BadHeader(const char* name, std::string_view value) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "the answer is not a model hub's, as its %s is %s: check HF_ENDPOINT and any proxy", name,
      value.empty() ? "missing" : Quoted(value)));
}

// A mirror may give no reason for a 404.
bool SaysNoSuchFile(const HttpResponse& response) {
  const std::string reason = response.Header("x-error-code");
  return response.status == 404 && (reason.empty() || reason == "EntryNotFound");
}

}  // namespace

absl::StatusOr<RemoteFile> ParseFileHeaders(const std::string& name, const HttpResponse& response) {
  RemoteFile file = {
      .name = name,
      .commit = response.Header("x-repo-commit"),
      .etag = BareEtag(EitherHeader(response, kLinkedEtag, "etag")),
  };
  if (!IsCommit(file.commit)) return BadHeader("X-Repo-Commit", file.commit);
  if (!IsPlainName(file.etag)) return BadHeader("ETag", file.etag);
  const std::string size = EitherHeader(response, kLinkedSize, "content-length");
  if (!absl::SimpleAtoi(size, &file.size) || file.size < 0) return BadHeader("length", size);
  return file;
}

absl::StatusOr<Listing> ParseListing(const std::string& body) {
  const Json answer = ParseJsonObject(body).value_or(Json());
  Listing listing = {.commit = GetMember<std::string>(answer, "sha").value_or("")};
  if (!IsCommit(listing.commit)) return BadHeader("commit", listing.commit);
  const Json* files = FindMember(answer, "siblings");
  if (files == nullptr) return BadHeader("list of files", "");
  for (const Json& file : *files) {
    ASSIGN_OR_RETURN(listing.files.emplace_back(), GetMember<std::string>(file, "rfilename"));
  }
  return listing;
}

absl::StatusOr<std::optional<RemoteFile>> HubClient::Find(
    const std::string& revision, const std::string& name,
    std::optional<std::chrono::milliseconds> time_limit) const {
  if (time_limit) return FindOnce(revision, name, *time_limit);
  for (Backoff backoff;;) {
    absl::StatusOr<std::optional<RemoteFile>> file = FindOnce(revision, name, {});
    if (!backoff.WaitToRetry(file.status())) return file;
  }
}

absl::StatusOr<Listing> HubClient::List(const std::string& revision,
                                        std::optional<std::chrono::milliseconds> time_limit) const {
  if (time_limit) return ListOnce(revision, *time_limit);
  for (Backoff backoff;;) {
    absl::StatusOr<Listing> listing = ListOnce(revision, {});
    if (!backoff.WaitToRetry(listing.status())) return listing;
  }
}

absl::Status HubClient::Read(const RemoteFile& file, int64_t offset, const ByteSink& sink) const {
  ASSIGN_OR_RETURN(const HttpRequest request, MakeFileRequest(file.commit, file.name));
  ASSIGN_OR_RETURN(const HttpResponse response, HttpGet(request, offset, sink));
  return response.status == 200 || response.status == 206 ? absl::OkStatus() : Explain(response);
}

absl::StatusOr<std::optional<RemoteFile>> HubClient::FindOnce(
    const std::string& revision, const std::string& name,
    std::chrono::milliseconds time_limit) const {
  ASSIGN_OR_RETURN(HttpRequest request, MakeFileRequest(revision, name));
  request.time_limit = time_limit;
  const absl::StatusOr<HttpResponse> response = HttpHead(request, kLinkedSize);
  RETURN_IF_ERROR(WithContext(response.status(), "cannot reach " + settings_.endpoint));
  if (SaysNoSuchFile(*response)) return std::nullopt;
  if (response->status >= 400) return Explain(*response);
  ASSIGN_OR_RETURN(RemoteFile file, ParseFileHeaders(name, *response));
  if (IsCommit(revision) && file.commit != revision) return BadHeader("X-Repo-Commit", file.commit);
  return file;
}

absl::StatusOr<Listing> HubClient::ListOnce(const std::string& revision,
                                            std::chrono::milliseconds time_limit) const {
  constexpr size_t kMaxListingBytes = size_t{32} << 20;
  const std::string path =
      absl::StrFormat("api/models/%s/revision/%s", repository_, UrlEncode(revision));
  ASSIGN_OR_RETURN(HttpRequest request, MakeRequest(path, "the model's files"));
  request.time_limit = time_limit;
  std::string body;
  const absl::StatusOr<HttpResponse> response =
      HttpGet(request, 0, [&body](int64_t /*offset*/, std::string_view bytes) {
        body += bytes;
        return body.size() <= kMaxListingBytes ? absl::OkStatus()
                                               : Invalid("its list of files does not end");
      });
  RETURN_IF_ERROR(WithContext(response.status(), "cannot reach " + settings_.endpoint));
  if (response->status != 200) {
    return WithContext(Explain(*response), "cannot list the model's files");
  }
  return ParseListing(body);
}

absl::StatusOr<HttpRequest> HubClient::MakeFileRequest(const std::string& revision,
                                                       const std::string& name) const {
  const std::string path = absl::StrReplaceAll(UrlEncode(name), {{"%2F", "/"}});
  return MakeRequest(absl::StrFormat("%s/resolve/%s/%s", repository_, UrlEncode(revision), path),
                     name);
}

absl::StatusOr<HttpRequest> HubClient::MakeRequest(const std::string& path,
                                                   const std::string& wanted) const {
  if (settings_.offline) {
    return absl::NotFoundError(absl::StrFormat(
        "HF_HUB_OFFLINE is set, and the cache in %s lacks %s", settings_.cache.string(), wanted));
  }
  return HttpRequest{
      .url = settings_.endpoint + "/" + path,
      .bearer_token = settings_.token,
      .stall_limit = settings_.stall_limit,
  };
}

absl::Status HubClient::Explain(const HttpResponse& refusal) const {
  const std::string reason = refusal.Header("x-error-code");
  const std::string message = refusal.Header("x-error-message");
  const std::string& hub = settings_.endpoint;
  if (reason == "GatedRepo") {
    return absl::PermissionDeniedError(absl::StrFormat(
        "the model is gated: ask for access at %s/%s, and set HF_TOKEN to a token of that account",
        hub, repository_));
  }
  if (reason == "RevisionNotFound") {
    return absl::NotFoundError("the model has no such branch, tag or commit");
  }
  if (message == "Invalid credentials in Authorization header") {
    return absl::UnauthenticatedError(
        absl::StrFormat("%s refuses the token: check HF_TOKEN or the token file", hub));
  }
  // To keep private models secret, the hub answers 401 for unknown ones too.
  if (reason == "RepoNotFound" || refusal.status == 401) {
    return absl::NotFoundError(absl::StrFormat(
        "%s shows no such model: check the name, or set HF_TOKEN if it is private", hub));
  }
  const std::string answer = absl::StrFormat("%s answered HTTP %d%s", hub, refusal.status,
                                             message.empty() ? "" : " " + Quoted(message));
  if (refusal.status == 403) {
    return absl::PermissionDeniedError(answer + ": check the name, and that HF_TOKEN may read it");
  }
  if (refusal.status == 429 || refusal.status >= 500) return absl::UnavailableError(answer);
  return absl::UnknownError(answer);
}

bool Backoff::WaitToRetry(const absl::Status& status) {
  constexpr std::chrono::seconds kLongestWait(1);
  if (!absl::IsUnavailable(status) || wait_ > kLongestWait) return false;
  std::this_thread::sleep_for(wait_);
  wait_ *= 3;
  return true;
}

}  // namespace bitsift
