#include "server/hub/listed_weights.h"

#include <algorithm>
#include <optional>
#include <string>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/hub/client.h"
#include "server/hub/name.h"

namespace bitsift::hub {

absl::Status CheckListedWeights(std::string_view model) {
  const std::optional<HubName> name = HubName::Parse(model);
  if (!name) return absl::OkStatus();
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  HubClient client(settings, name->repository);
  client.set_retry_policy(RetryPolicy::kSingleTry);
  const RepoListing listing = client.List(name->revision).value_or(RepoListing());
  const auto has = [&](const char* file) { return std::ranges::count(listing.files, file) > 0; };
  if (has(checkpoint::kWeightsFile) || has(checkpoint::kShardIndexFile) ||
      checkpoint::FindLoneWeights(listing.files)) {
    return absl::OkStatus();
  }
  for (const char* pickle : checkpoint::kPickleFiles) {
    if (has(pickle)) return checkpoint::PickleError(std::string(model), pickle);
  }
  return absl::OkStatus();
}

}  // namespace bitsift::hub
