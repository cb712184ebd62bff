// From a user's text to windows of tokens.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/eval/windows.h"
#include "server/records/records.h"
#include "server/text/model_text.h"

namespace bitsift::quantizer {

struct CalibrationOptions {
  int64_t tokens = 0;
  int window = 0;
  int held_out_windows = 0;  // a short text gives fewer: they take at most an eighth of it
  uint64_t seed = 0;
};

struct Calibration {
  eval::TokenWindows windows;      // with fewer tokens than were asked for, if the text is short
  std::vector<int32_t> held_out;   // further windows, end to end
  std::vector<std::string> notes;  // for the user
};

// The documents' passages are shuffled, and only those that are needed are tokenized.
absl::StatusOr<Calibration> MakeCalibration(std::span<const records::Record> records,
                                            const text::ModelText& model,
                                            const CalibrationOptions& options);

}  // namespace bitsift::quantizer
