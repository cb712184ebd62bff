#pragma once

#include <string>

#include "server/serving/server_state.h"

namespace bitsift::serving {

inline constexpr const char* kMetricsContentType = "text/plain; version=0.0.4; charset=utf-8";

// In Prometheus's text format. Nothing is computed for it between scrapes.
std::string RenderMetrics(const ServerState& server);

}  // namespace bitsift::serving
