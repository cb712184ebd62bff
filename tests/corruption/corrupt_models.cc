// corrupt_models COUNT [FIRST_SEED]
//
// Damages one file of a fixture for each seed, and then loads and runs the model in a process of
// its own. That must end in an error or a result, within the caps.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/files.h"
#include "base/status.h"
#include "kernels/devices.h"
#include "kernels/random.h"
#include "server/checkpoint/gguf/text/text.h"
#include "server/model/model.h"
#include "server/model/run/plan_builder.h"
#include "server/text/model_text.h"
#include "tests/corruption/damage.h"
#include "tests/testing.h"

// An allocation that is never touched would escape the cap on resident memory.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __asan_default_options() {
  return "max_allocation_size_mb=256:quarantine_size_mb=32";
}

namespace bitsift {
namespace {

namespace fs = std::filesystem;

constexpr rlim_t kMostProcessorSeconds = 5;
constexpr int64_t kMostMegabytes = 256;
constexpr int kLoaded = 10;
constexpr int kRefused = 11;

struct Fixture {
  fs::path model;  // a folder, or a GGUF file
  std::vector<fs::path> files;
};

std::vector<Fixture> FindFixtures() {
  std::map<fs::path, std::vector<fs::path>> folders;
  for (const char* kind : {"models", "quantized", "gguf", "native", "mtp"}) {
    for (const auto& entry : fs::recursive_directory_iterator(FixturePath(kind))) {
      const fs::path& file = entry.path();
      if (is_regular_file(file) && !file.filename().string().starts_with("expected"))
        folders[file.parent_path()].push_back(file);
    }
  }
  std::vector<Fixture> fixtures;
  for (auto& [folder, files] : folders) {
    std::ranges::sort(files);
    if (files[0].extension() == ".gguf") fixtures.push_back({files[0], files});
    if (exists(folder / "config.json")) fixtures.push_back({folder, files});
  }
  return fixtures;
}

// Only the GGUF fixtures have any.
absl::Status UseText(const fs::path& model) {
  text::TextDocuments documents;
  ASSIGN_OR_RETURN(documents.files, checkpoint::ReadGgufTextFiles(model));
  ASSIGN_OR_RETURN(const text::ModelText text, text::ModelText::Parse(documents));
  text.tokenizer().Encode("Déjà vu, 1234 times").IgnoreError();
  return text.EncodeChat({.messages = {{"user", "Hello"}}}).status();
}

absl::Status RunTwoTokens(model::StepRunner& runner) {
  const model::Steering plain;
  model::PlanBuilder builder(runner.limits());
  builder.AddRun(0, 0, std::array{0, runner.limits().vocabulary - 1});
  builder.AddSample(1, &plain);
  runner.Submit(builder.TakePlan());
  return runner.Collect().status();
}

absl::Status LoadAndRun(const fs::path& path) {
  if (path.extension() == ".gguf") UseText(path).IgnoreError();
  ASSIGN_OR_RETURN(OpenedDevice device, OpenDevice("cpu", 1));
  ASSIGN_OR_RETURN(const auto model, model::LoadModel(path, std::move(device.backend),
                                                      {.context = kPageTokens,
                                                       .max_batch = 1,
                                                       .step_tokens = kPageTokens,
                                                       .speculation = model::Speculation::kAuto}));
  RETURN_IF_ERROR(RunTwoTokens(*model));
  return model->draft_runner() != nullptr ? RunTwoTokens(*model->draft_runner()) : absl::OkStatus();
}

[[noreturn]] void RunChild(const fs::path& model) {
  const rlimit seconds{kMostProcessorSeconds, kMostProcessorSeconds};
  setrlimit(RLIMIT_CPU, &seconds);
  const absl::Status status = LoadAndRun(model);
  // An internal error is a fault of ours, and one with no words helps nobody.
  if (status.ok() || (!status.message().empty() && !absl::IsInternal(status)))
    _exit(status.ok() ? kLoaded : kRefused);
  absl::FPrintF(stderr, "%s\n", status.ToString());
  _exit(1);
}

struct Outcome {
  explicit Outcome(const fs::path& model) {
    const pid_t child = fork();
    if (child == 0) RunChild(model);
    int status = 0;
    rusage usage{};
    wait4(child, &status, 0, &usage);
    code = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
    megabytes = usage.ru_maxrss / 1024;
    for (const timeval time : {usage.ru_utime, usage.ru_stime})
      seconds += time.tv_sec + time.tv_usec / 1e6;
  }

  bool clean() const {
    return (code == kLoaded || code == kRefused) && megabytes <= kMostMegabytes;
  }

  int code;  // a signal's is negative
  int64_t megabytes;
  double seconds = 0;
};

int Run(int64_t count, int64_t first_seed) {
  const std::vector<Fixture> fixtures = FindFixtures();
  int faults = 0;
  for (const Fixture& fixture : fixtures) {
    if (Outcome(fixture.model).code == kLoaded) continue;
    absl::PrintF("%s does not load even undamaged\n", fixture.model.string());
    ++faults;
  }
  int loaded = 0;
  int64_t megabytes = 0;
  double seconds = 0;
  for (int64_t seed = first_seed; seed < first_seed + count; ++seed) {
    const Fixture& fixture = fixtures[RandomBits(seed, 0) % fixtures.size()];
    const fs::path& victim = fixture.files[RandomBits(seed, 1) % fixture.files.size()];
    const TempFolder copy;
    for (const fs::path& file : fixture.files) {
      if (file != victim) create_symlink(absolute(file), copy.path() / file.filename());
    }
    std::string contents = ReadFile(victim).value();
    const std::string damage = Damage(victim.string(), contents, RandomBits(seed, 2));
    copy.Write(victim.filename().string(), contents);

    const Outcome outcome(is_directory(fixture.model) ? copy.path()
                                                      : copy.path() / fixture.model.filename());
    loaded += outcome.code == kLoaded ? 1 : 0;
    megabytes = std::max(megabytes, outcome.megabytes);
    seconds = std::max(seconds, outcome.seconds);
    if (outcome.clean()) continue;
    absl::PrintF("seed %d: status %d, %d MB: %s: %s\n", seed, outcome.code, outcome.megabytes,
                 victim.string(), damage);
    std::fflush(stdout);
    ++faults;
  }
  absl::PrintF("%d corruptions of %d models: %d loaded, %d faults; at most %d MB and %.2f s\n",
               count, fixtures.size(), loaded, faults, megabytes, seconds);
  return faults == 0 ? 0 : 1;
}

}  // namespace
}  // namespace bitsift

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  int64_t count = 0;
  int64_t first_seed = 0;
  if (argc < 2 || !absl::SimpleAtoi(argv[1], &count) ||
      (argc > 2 && !absl::SimpleAtoi(argv[2], &first_seed))) {
    absl::FPrintF(stderr, "usage: corrupt_models COUNT [FIRST_SEED]\n");
    return 2;
  }
  return bitsift::Run(count, first_seed);
}
