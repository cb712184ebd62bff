// How the commands word and print what they report.
#pragma once

#include <cstdint>
#include <cstdio>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "kernels/backend.h"
#include "server/hub/hub.h"
#include "server/model/model.h"

namespace bitsift::cli {

// "512 B", "83.2 MiB", "4.5 GiB".
std::string DescribeBytes(int64_t bytes);

// "llama, 134.5M parameters, int4g32".
std::string DescribeModel(const model::ModelInfo& info);

// Of its draft model or MTP head, which it must have.
std::string DescribeDrafter(const model::ModelInfo& info);

// "cpu (AVX2, 8 threads)".
std::string DescribeDevice(const DeviceInfo& device);

// Prints one line of a report, with the values of all lines in one column.
void PrintRow(std::FILE* out, std::string_view label, std::string_view value);
std::string FormatRow(std::string_view label, std::string_view value);

// These print rows on standard error.
void PrintNote(const std::string& note);
hub::HubLog PrintedHubLog();

// The line with which a command fails.
std::string FormatError(const std::string& message);

// Prints one line on standard output.
void PrintJson(const nlohmann::ordered_json& report);

}  // namespace bitsift::cli
