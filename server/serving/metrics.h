#pragma once

#include <string>

#include "server/serving/server_state.h"

namespace bitsift::serving {

inline constexpr const char* kMetricsContentType = "text/plain; version=0.0.4; charset=utf-8";

// In Prometheus's text format. Nothing is computed for it between scrapes.
// A reader with a named key sees no other key's use, unless it is an admin's.
std::string RenderMetrics(const ServerState& server, const KeyHolder& reader = {});

}  // namespace bitsift::serving
