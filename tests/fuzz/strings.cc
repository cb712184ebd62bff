// The parsers of names, settings and small files. An input has a section for each that it calls.
// Nothing here opens a connection.

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/cgroup.h"
#include "kernels/quant/codec.h"
#include "server/api/transport/listen_address.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/hub/client.h"
#include "server/hub/name.h"
#include "server/serving/browser_guard.h"
#include "server/serving/calls/call_log.h"
#include "server/serving/calls/keys.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

std::vector<std::string> Lines(const std::string& text) { return absl::StrSplit(text, '\n'); }

// Whether a path that is made of it leads to something of its own, inside the folder.
bool StaysInside(const std::string& name) {
  const std::filesystem::path path = std::filesystem::path("/cache") / name.c_str();
  return path.has_filename() && path.lexically_normal().string() == "/cache/" + name;
}

bool CheckHubName(const std::string& text) {
  const std::optional<hub::HubName> name = hub::HubName::Parse(text);
  if (!name) return false;
  REQUIRE(StaysInside(name->repository) && StaysInside(name->revision));
  REQUIRE(name->tag.empty() || StaysInside(name->tag));
  const std::string tag = name->tag.empty() ? "" : ":" + name->tag;
  const auto again = hub::HubName::Parse("hf.co/" + name->repository + tag + "@" + name->revision);
  REQUIRE(again && again->repository == name->repository && again->revision == name->revision &&
          again->tag == name->tag);
  return true;
}

// A tag, and then a file on each line.
bool CheckFileNames(const std::string& text) {
  const std::vector<std::string> lines = Lines(text);
  if (const std::optional<std::string> lone = checkpoint::FindLoneWeights(lines))
    REQUIRE(StaysInside(*lone));
  const checkpoint::GgufChoices choices(lines);
  for (const std::string& model : choices.models()) {
    REQUIRE(StaysInside(model));
    const std::optional<checkpoint::GgufShardName> shard = checkpoint::GgufShardName::Parse(model);
    if (shard && shard->count > 100) return false;
    if (shard) REQUIRE(shard->AllNames().front() == model);
  }
  const absl::StatusOr<std::vector<std::string>> picked = choices.Pick(lines[0]);
  if (!Accepted(picked)) return false;
  REQUIRE(std::ranges::count(choices.models(), picked->front()) == 1);
  return true;
}

bool CheckListing(const std::string& text) {
  const absl::StatusOr<hub::RepoListing> listing = hub::ParseListing(text);
  if (Accepted(listing)) REQUIRE(StaysInside(listing->commit));
  return listing.ok();
}

bool CheckHubHeaders(const std::string& text) {
  hub::HttpResponse response = {.status =
                                    text.find("content-range") == std::string::npos ? 200 : 206};
  for (const std::string& line : Lines(text)) {
    const std::pair<std::string, std::string> header =
        absl::StrSplit(line, absl::MaxSplits(' ', 1));
    response.headers.insert(header);
  }
  const absl::StatusOr<hub::RemoteFile> file = hub::ParseFileHeaders("config.json", response);
  if (!Accepted(file)) return false;
  REQUIRE(StaysInside(file->commit) && StaysInside(file->etag) && file->size >= 0);
  return true;
}

bool CheckFormatName(const std::string& text) {
  const absl::StatusOr<QuantFormat> format = ParseFormat(text);
  if (!Accepted(format)) return false;
  REQUIRE(CheckFormat(*format).ok());
  REQUIRE(ParseFormat(FormatName(*format)).value() == *format);
  return true;
}

bool CheckAddress(const std::string& text) {
  const absl::StatusOr<api::ListenAddress> address = api::ListenAddress::Parse(text);
  if (!Accepted(address)) return false;
  REQUIRE(!address->host.empty() && address->port >= 0 && address->port <= 65535);
  const absl::StatusOr<api::ListenAddress> again = api::ListenAddress::Parse(address->ToString());
  REQUIRE(again.ok() && again->host == address->host && again->port == address->port);
  return true;
}

// As a flag's value, and as the headers of a request.
bool CheckOriginOrHost(const std::string& text) {
  bool accepted = false;
  for (const auto parse : {serving::ParseOrigins, serving::ParseHosts}) {
    const absl::StatusOr<serving::NameSet> names = parse(text);
    if (!Accepted(names)) continue;
    accepted = true;
    REQUIRE(parse(absl::StrJoin(*names, ",")) == names);
    serving::BrowserGuard guard = {.checks_origin = true, .checks_host = true};
    (parse == serving::ParseOrigins ? guard.origins : guard.hosts) = *names;
    for (const std::string& name : *names) {
      REQUIRE(std::ranges::all_of(name, absl::ascii_isgraph));
      REQUIRE(
          (parse == serving::ParseOrigins ? guard.Check(name, "") : guard.Check("", name)).ok());
    }
  }
  const serving::BrowserGuard strict = {.checks_origin = true, .checks_host = true};
  REQUIRE(strict.Check(text, "").ok() == text.empty());
  REQUIRE(!strict.Check("", text + ".example").ok());
  return accepted;
}

bool CheckKeysFile(const std::string& text) {
  const auto keys = serving::ParseKeys(text);
  const auto in_file = serving::ParseKeysFile(text);
  REQUIRE(serving::ParseKeys(AsOnWindows(text)) == keys);
  REQUIRE(serving::ParseKeysFile(AsOnWindows(text)) == in_file);
  // A file differs from a flag only in refusing commas, and in taking settings.
  REQUIRE(!Accepted(keys) || in_file == keys || absl::StrContains(text, ','));
  // Errors go to the log.
  REQUIRE(!absl::StrContains(keys.status().message(), "secret"));
  REQUIRE(!absl::StrContains(in_file.status().message(), "secret"));
  if (!Accepted(keys) && !Accepted(in_file)) return false;
  const std::vector<serving::ListedKey>& listed = keys.ok() ? *keys : *in_file;
  REQUIRE(!listed.empty());
  if (!serving::CheckKeysAgree(listed).ok()) return false;
  const serving::Keys guard(listed, {});
  for (const serving::ListedKey& key : listed) {
    const auto alone = serving::ParseKeys("," + key.secret);
    REQUIRE(alone.ok() && alone->size() == 1 && alone->front().secret == key.secret);
    const auto holder = guard.Check("Bearer " + key.secret, serving::Right::kUse);
    REQUIRE(holder.ok() && listed.at(holder->number - 1) == key);
    REQUIRE(holder->name == key.name && holder->limits == key.limits);
  }
  return true;
}

bool CheckTraceParent(const std::string& header) {
  const std::optional<serving::TraceParent> trace = serving::ParseTraceParent(header);
  if (!trace) return false;
  REQUIRE(header.substr(3, 49) == trace->trace_id + "-" + trace->parent_id);
  REQUIRE(std::ranges::all_of(trace->trace_id + trace->parent_id, absl::ascii_isxdigit));
  return true;
}

bool CheckAuthorization(const std::string& header) {
  static const serving::ListedKey secrets[] = {{"secret-1"}, {"secret-2"}};
  static const serving::Keys keys({&secrets[0], 1}, {&secrets[1], 1});
  const std::vector<std::string> words =
      absl::StrSplit(header, absl::ByAnyChar(" \t\n\v\f\r"), absl::SkipEmpty());
  const absl::StatusOr<serving::KeyHolder> holder = keys.Check(header, serving::Right::kUse);
  const int32_t number = holder.ok() ? holder->number : 0;
  REQUIRE(keys.Check(header, serving::Right::kAdminister).ok() == (number == 2));
  if (!Accepted(holder)) {
    REQUIRE(!absl::StrContains(holder.status().message(), "secret"));
    return false;
  }
  REQUIRE(number == 1 || number == 2);
  REQUIRE(words.size() == 2 && absl::EqualsIgnoreCase(words[0], "bearer") &&
          words[1] == secrets[number - 1].secret);
  return true;
}

// The contents of these files, with a bar between them.
bool CheckCgroup(const std::string& text) {
  constexpr const char* kNames[] = {"proc/self/cgroup",
                                    "proc/self/mountinfo",
                                    "g/a/memory.stat",
                                    "g/cpu.max",
                                    "g/memory.max",
                                    "g/a/memory.high",
                                    "g/a/memory.current",
                                    "g/a/cpu.cfs_quota_us",
                                    "g/a/cpu.cfs_period_us",
                                    "g/a/memory.limit_in_bytes",
                                    "g/a/memory.usage_in_bytes"};
  // Two dots, also in octal or hexadecimal, would lead out of the temporary folder.
  for (const char* dots : {"..", "\\56", "\\056", "\\x", "\\X", "\\u", "\\U"}) {
    if (absl::StrContains(text, dots)) return false;
  }
  const std::vector<std::string> contents = absl::StrSplit(text, '|');
  Sections files;
  for (size_t i = 0; i < std::min(contents.size(), std::size(kNames)); ++i) {
    if (!contents[i].empty()) files[kNames[i]] = contents[i];
  }
  const std::filesystem::path root = WriteFolder(files);
  const std::optional<double> processors = CgroupCpuLimit(root);
  REQUIRE(!processors || (std::isfinite(*processors) && *processors >= 0));
  const std::optional<CgroupMemory> memory = CgroupMemoryLimit(root);
  REQUIRE(!memory || (memory->free_bytes >= 0 && memory->free_bytes <= memory->limit_bytes));
  return processors && memory;
}

struct Parser {
  const char* section;
  bool (*check)(const std::string& text);
  std::vector<std::string> examples;
};

const std::vector<Parser>& Parsers() {
  const std::string commit(40, 'a');
  static const std::vector<Parser> parsers = {
      {"hub", CheckHubName, {"gpt2", "hf.co/owner/name-1.5:Q4_K_M@refs/pr/1", "a/b@v2:f16"}},
      {"files",
       CheckFileNames,
       {"q4_k\nm-Q4_K.gguf\nm-Q4_K_M.gguf\nmmproj-f16.gguf\nimatrix.gguf\nm.safetensors",
        "BF16\nbf16/m-00002-of-00002.gguf\nbf16/m-00001-of-00002.gguf"}},
      {"listing", CheckListing, {R"({"sha":")" + commit + R"(","siblings":[{"rfilename":"a"}]})"}},
      {"headers",
       CheckHubHeaders,
       {"x-repo-commit " + commit + "\netag W/\"abc\"\ncontent-length 12",
        "x-repo-commit " + commit + "\nx-linked-etag \"abc\"\nx-linked-size 12"}},
      {"format", CheckFormatName, {"int4g128", "int4+4", "fp8e5m2row", "bf16"}},
      {"address", CheckAddress, {"127.0.0.1:50051", "[::1]:0", "localhost:65535"}},
      {"origin",
       CheckOriginOrHost,
       {"https://App.example:443/, http://[::1]:3000,null", "localhost:80,llm.example.,*"}},
      {"keys",
       CheckKeysFile,
       {"# The team's\n secret-1, secret-2\n\nsecret-1",
        "secret-1 name=a max_calls=2\nsecret-2\tname=b.1 tokens_per_minute=90000"}},
      {"traceparent", CheckTraceParent, {"00-" + std::string(32, 'a') + "-0123456789abcdef-01"}},
      {"authorization", CheckAuthorization, {"Bearer secret-1", "bearer  secret-2\t"}},
      {"cgroup",
       CheckCgroup,
       {"0::/p q/a|1 2 0:3 /p\\040q /g rw - cgroup2 none rw|active_file 5|15 10|900|max|70",
        "4:cpu,memory:/a\n0::/|1 2 0:3 / /g rw shared:1 - cgroup none rw,cpu,memory|"
        "total_inactive_file 5\nhierarchical_memory_limit 80|||||15|10|900|70"}},
  };
  return parsers;
}

bool TryStrings(std::string_view input) {
  Sections sections = SplitSections(input);
  bool used = false;
  for (const Parser& parser : Parsers()) {
    if (sections.contains(parser.section)) used |= parser.check(sections[parser.section]);
  }
  return used;
}

std::vector<std::string> StringsExamples() {
  std::vector<std::string> examples;
  for (const Parser& parser : Parsers()) {
    for (const std::string& text : parser.examples) {
      examples.push_back(JoinSections({{parser.section, text}}));
    }
  }
  return examples;
}

}  // namespace

const Target kStrings = {"strings", TryStrings, StringsExamples, R"(
    . .. / /.. @ : -- [ ] + - .gguf .GGUF -00001-of-00003 .safetensors adapter_ IQ4_XS mxfp4 g row
    int2 int8 nf4 fp12 f32 # , ' " Bearer secret-1 max slab_reclaimable)"};

}  // namespace bitsift::fuzz
