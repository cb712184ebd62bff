// What `serve` says as it starts.
#pragma once

#include <string>

#include "base/system/log.h"
#include "server/cli/serve/serve.h"
#include "server/serving/models/served_model.h"

namespace bitsift::cli {

void LogRow(Log& log, const char* label, const std::string& message);
void LogWarning(Log& log, const std::string& message);

// A model's device, memory and context, and what is odd in its files.
void LogSummary(Log& log, const ServeFlags& flags, const serving::ServedModel& model,
                const std::string& why_not_gpu);

// Commands that ask `model` for a reply, as a paragraph.
std::string CallsToTry(const ServeFlags& flags, const serving::ServedModel& model,
                       const api::ListenAddress& address);

}  // namespace bitsift::cli
