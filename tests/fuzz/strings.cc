// The parsers of names, settings and small files. An input has a section for each that it calls.
// Nothing here opens a connection.

#include <algorithm>

#include "absl/strings/str_split.h"
#include "kernels/quant/codec.h"
#include "server/api/listen_address.h"
#include "server/checkpoint/gguf/file_names.h"
#include "server/checkpoint/hub_client.h"
#include "server/checkpoint/hub_name.h"
#include "server/checkpoint/model_files.h"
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
  const std::optional<HubName> name = HubName::Parse(text);
  if (!name) return false;
  REQUIRE(StaysInside(name->repository) && StaysInside(name->revision));
  REQUIRE(name->tag.empty() || StaysInside(name->tag));
  const std::string tag = name->tag.empty() ? "" : ":" + name->tag;
  const auto again = HubName::Parse("hf.co/" + name->repository + tag + "@" + name->revision);
  REQUIRE(again && again->repository == name->repository && again->revision == name->revision &&
          again->tag == name->tag);
  return true;
}

// A tag, and then a file on each line.
bool CheckFileNames(const std::string& text) {
  const std::vector<std::string> lines = Lines(text);
  if (const std::optional<std::string> lone = FindLoneWeights(lines)) REQUIRE(StaysInside(*lone));
  const GgufChoices choices(lines);
  for (const std::string& model : choices.models()) {
    REQUIRE(StaysInside(model));
    const std::optional<ShardName> shard = ShardName::Parse(model);
    if (shard && shard->count > 100) return false;
    if (shard) REQUIRE(shard->AllNames().front() == model);
  }
  const absl::StatusOr<std::vector<std::string>> picked = choices.Pick(lines[0]);
  if (!Accepted(picked)) return false;
  REQUIRE(std::ranges::count(choices.models(), picked->front()) == 1);
  return true;
}

bool CheckListing(const std::string& text) {
  const absl::StatusOr<Listing> listing = ParseListing(text);
  if (Accepted(listing)) REQUIRE(StaysInside(listing->commit));
  return listing.ok();
}

bool CheckHubHeaders(const std::string& text) {
  HttpResponse response;
  for (const std::string& line : Lines(text)) {
    const std::pair<std::string, std::string> header =
        absl::StrSplit(line, absl::MaxSplits(' ', 1));
    response.headers.insert(header);
  }
  const absl::StatusOr<RemoteFile> file = ParseFileHeaders("config.json", response);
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
  const absl::StatusOr<ListenAddress> address = ListenAddress::Parse(text);
  if (!Accepted(address)) return false;
  REQUIRE(!address->host.empty() && address->port >= 0 && address->port <= 65535);
  const absl::StatusOr<ListenAddress> again = ListenAddress::Parse(address->ToString());
  REQUIRE(again.ok() && again->host == address->host && again->port == address->port);
  return true;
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
  };
  return parsers;
}

bool Check(std::string_view input) {
  Sections sections = SplitSections(input);
  bool used = false;
  for (const Parser& parser : Parsers()) {
    if (sections.contains(parser.section)) used |= parser.check(sections[parser.section]);
  }
  return used;
}

std::vector<std::string> Examples() {
  std::vector<std::string> examples;
  for (const Parser& parser : Parsers()) {
    for (const std::string& text : parser.examples) {
      examples.push_back(JoinSections({{parser.section, text}}));
    }
  }
  return examples;
}

}  // namespace

const Target kStrings = {"strings", Check, Examples, R"(
    . .. / /.. @ : -- [ ] + - .gguf .GGUF -00001-of-00003 .safetensors adapter_ IQ4_XS mxfp4 g row
    int2 int8 nf4 fp12 f32)"};

}  // namespace bitsift::fuzz
