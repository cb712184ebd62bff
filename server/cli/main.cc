#include <cstdio>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "base/system/process_limits.h"
#include "server/cli/command_line.h"
#include "server/cli/report.h"

namespace {

constexpr int kExitFailure = 1;
constexpr int kExitBadUsage = 2;

int Fail(absl::string_view message, int exit_status) {
  if (!message.empty())
    absl::FPrintF(stderr, "%s", bitsift::cli::FormatError(std::string(message)));
  return exit_status;
}

}  // namespace

int main(int argc, char** argv) {
  // Debian's Abseil leaves it on, at four times the cost of a lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  bitsift::LimitMallocArenas();

  const absl::StatusOr<bitsift::cli::Command> command = bitsift::cli::ParseCommandLine(argc, argv);
  if (!command.ok()) return Fail(command.status().message(), kExitBadUsage);
  if (const absl::Status status = (*command)(); !status.ok()) {
    return Fail(status.message(), kExitFailure);
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    return Fail("could not write to standard output", kExitFailure);
  }
  return 0;
}
