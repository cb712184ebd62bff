#include "clients/cpp/loadtest/openai/discovery.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/status.h"
#include "base/utf8.h"
#include "clients/cpp/loadtest/openai/chunks.h"
#include "clients/cpp/loadtest/openai/http_transport.h"

namespace bitsift {
namespace {

struct ModelListing {
  long status = 0;
  std::string body;
};

size_t AppendToListing(char* data, size_t /*one*/, size_t size, void* listing) {
  constexpr size_t kMaxBytes = size_t{16} << 20;
  std::string& body = static_cast<ModelListing*>(listing)->body;
  body.append(data, size);
  return body.size() <= kMaxBytes ? size : 0;
}

const char* AdviceOn(CURLcode code) {
  switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION: return "; --tls-ca FILE gives the authority to trust";
    case CURLE_SSL_CONNECT_ERROR: return "; if it does not use TLS, write http://";
    case CURLE_GOT_NOTHING:
    case CURLE_RECV_ERROR:
    case CURLE_UNSUPPORTED_PROTOCOL:
      return "; it may want https:// or a client certificate, or be a gRPC port, for --server";
    default: return "";
  }
}

absl::StatusOr<ModelListing> GetListing(const ApiEndpoint& endpoint) {
  constexpr double kSeconds = 10;
  ModelListing listing;
  std::array<char, CURL_ERROR_SIZE> error = {};
  const CurlHandle curl = endpoint.NewRequest("models", kSeconds);
  curl_easy_setopt(curl.get(), CURLOPT_ERRORBUFFER, error.data());
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, &AppendToListing);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &listing);
  if (const CURLcode code = curl_easy_perform(curl.get()); code != CURLE_OK) {
    const std::string cause = error[0] != '\0' ? error.data() : curl_easy_strerror(code);
    return absl::UnavailableError(absl::StrFormat("no answer from %s: %s%s", endpoint.name(),
                                                  Printable(cause), AdviceOn(code)));
  }
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &listing.status);
  return listing;
}

absl::Status KeyError(const ApiEndpoint& endpoint, const std::string& message) {
  return absl::UnauthenticatedError(absl::StrFormat(
      "%s %s (%s)", endpoint.name(),
      endpoint.has_key() ? "does not take the key of --api-key"
                         : "needs a key; give --api-key KEY or set BITSIFT_URL_API_KEY, as "
                           "--url sends neither BITSIFT_API_KEY nor a config's key for serve",
      message));
}

v1::Model ModelNamed(const std::string& name) {
  v1::Model model;
  model.set_name(name);
  model.set_has_chat_template(true);  // or else the trial fails
  return model;
}

// The context is in vLLM's member, which bitsift has too, or in llama.cpp's.
v1::Model ReadListedModel(const Json& entry) {
  v1::Model model = ModelNamed(GetMember<std::string>(entry, "id").value_or(""));
  const Json* const meta = FindMember(entry, "meta");
  const int64_t context =
      GetMember<int64_t>(entry, "max_model_len")
          .value_or(meta != nullptr ? GetMember<int64_t>(*meta, "n_ctx").value_or(0) : 0);
  model.set_context_length(std::clamp<int64_t>(context, 0, INT32_MAX));
  return model;
}

std::vector<v1::Model> ReadListing(const std::string& body) {
  const absl::StatusOr<Json> json = ParseJsonObject(body);
  const Json* const list = json.ok() ? FindMember(*json, "data") : nullptr;
  std::vector<v1::Model> models;
  if (list == nullptr) return models;
  for (const Json& entry : *list) {
    v1::Model model = ReadListedModel(entry);
    if (!model.name().empty()) models.push_back(std::move(model));
  }
  return models;
}

absl::StatusOr<RequestOutcome> SendTrial(const ApiEndpoint& endpoint, const RequestDialect& dialect,
                                         const v1::GenerateRequest& trial, double timeout) {
  ASSIGN_OR_RETURN(const std::unique_ptr<LoadTransport> transport,
                   OpenHttpTransport(endpoint, dialect));
  std::optional<RequestOutcome> outcome;
  transport->Send(trial, timeout, [&outcome](RequestOutcome ended) { outcome = std::move(ended); });
  while (!outcome) transport->Receive(timeout);
  return *std::move(outcome);
}

bool FindsFault(const RequestOutcome& outcome) {
  return outcome.http_status == 400 || outcome.http_status == 422;
}

}  // namespace

absl::StatusOr<v1::Model> DiscoverModel(const ApiEndpoint& endpoint, const std::string& name) {
  ASSIGN_OR_RETURN(const ModelListing listing, GetListing(endpoint));
  const std::vector<v1::Model> models = ReadListing(listing.body);
  if (!name.empty()) {
    const auto listed = std::ranges::find(models, name, &v1::Model::name);
    return listed != models.end() ? *listed : ModelNamed(name);
  }
  if (listing.status == 401) return KeyError(endpoint, ErrorMessageIn(listing.body));
  if (models.size() == 1) return models[0];
  if (models.empty()) {
    return absl::NotFoundError(
        absl::StrFormat("%s/models lists no model (HTTP %d: %s); check --url, or give --model NAME",
                        endpoint.name(), listing.status, ErrorMessageIn(listing.body)));
  }
  std::string names;
  for (const v1::Model& model : models) absl::StrAppend(&names, " \"", model.name(), "\"");
  return Invalid("give --model NAME, as the server has several:%s", Printable(names));
}

absl::StatusOr<RequestDialect> DiscoverDialect(const ApiEndpoint& endpoint, RequestDialect dialect,
                                               const v1::GenerateRequest& trial, double timeout) {
  ASSIGN_OR_RETURN(RequestOutcome outcome, SendTrial(endpoint, dialect, trial, timeout));
  if (FindsFault(outcome)) {
    dialect.extensions = false;
    ASSIGN_OR_RETURN(outcome, SendTrial(endpoint, dialect, trial, timeout));
  }
  const int status = *outcome.http_status;
  if (status < 300 || status >= 500 || status == 429) return dialect;
  const std::string message(outcome.status.message());
  if (status == 401) return KeyError(endpoint, message);
  const bool may_lack_template =
      trial.has_chat() && absl::StrContains(absl::AsciiStrToLower(message), "template");
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s/%s answers a trial request with HTTP %d: %s%s", endpoint.name(), RouteOf(trial), status,
      message, may_lack_template ? " (a model with no chat template needs --raw)" : ""));
}

}  // namespace bitsift
