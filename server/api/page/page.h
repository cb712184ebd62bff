// The chat page: its HTML at /, and its other files under /page/. They need no key, since they are
// the same on every server. The page gets all else from the APIs and /metrics, as any client would.
#pragma once

#include <string_view>

#include "server/api/transport/http/http_server.h"

namespace bitsift::api {

bool IsPagePath(std::string_view path);

// Requires IsPagePath(path).
HttpAnswer AnswerPage(std::string_view path);

}  // namespace bitsift::api
