// The flags that the commands which talk to a server share.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "clients/cpp/commands.h"
#include "server/cli/flags/flag_kinds.h"
#include "server/sampling/settings.h"

namespace bitsift::cli {

inline constexpr int32_t kMaxInt = std::numeric_limits<int32_t>::max();
inline constexpr double kWeek = 7 * 86400;  // the most for a flag in seconds

// --server, and the key and certificates that let a client in.
void AddServerFlags(CLI::App& app, std::string& server, AccessFlags& access);

void AddModelNameFlag(CLI::App& app, std::string& model);

void AddSettingFlag(CLI::App& app, const sampling::SettingInfo& setting, ReplyFlags& flags);

}  // namespace bitsift::cli
