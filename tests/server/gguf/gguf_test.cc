#include "server/checkpoint/gguf/gguf.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "absl/strings/str_join.h"
#include "base/files.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/gguf/text/pre_tokenizers.h"
#include "server/checkpoint/gguf/text/text.h"
#include "server/text/model_text.h"
#include "server/text/tokenizer/files/tokenizer_file.h"
#include "tests/server/gguf/edited.h"
#include "tests/server/gguf/fixtures.h"

namespace bitsift::checkpoint {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

// As in make_gguf_fixtures.py. Adding 0 makes -0 equal to it.
uint64_t Checksum(const QuantMatrix& matrix) {
  std::vector<float> values(matrix.columns());
  uint64_t sum = 0;
  uint64_t factor = 1;
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    matrix.DecodeRow(row, values);
    for (const float value : values) {
      sum += std::bit_cast<uint32_t>(value + 0.0F) * factor;
      factor += 2;
    }
  }
  return sum;
}

absl::StatusOr<text::ModelText> TextOf(const fs::path& path) {
  text::TextDocuments documents = {.origin = path};
  ASSIGN_OR_RETURN(documents.files, ReadGgufTextFiles(path));
  return text::ModelText::Parse(documents);
}

class GgufTest : public testing::TestWithParam<const char*> {
 protected:
  const GgufFixture fixture{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Files, GgufTest, testing::ValuesIn(kGgufFixtures),
                         [](const auto& info) { return info.param; });

TEST_P(GgufTest, DecodesAsTheGgufPackageDoesInHuggingFacesOrder) {
  ASSERT_OK_AND_ASSIGN(const Checkpoint checkpoint, OpenCheckpoint(fixture.path));
  ThreadPool pool(2);
  std::map<std::string, uint64_t> checksums;
  for (const auto& [name, weight] : checkpoint.weights) {
    ASSERT_OK_AND_ASSIGN(const QuantMatrix matrix, weight.import(pool));
    EXPECT_EQ(matrix.format(), weight.format) << name;
    checksums[name] = Checksum(matrix);
  }
  EXPECT_THAT(checksums,
              testing::ContainerEq(fixture.expected.at("checksums").get<decltype(checksums)>()));
}

TEST_P(GgufTest, PassesTheChecksThatComeBeforeADownload) {
  ASSERT_OK_AND_ASSIGN(const Gguf gguf, Gguf::Open(fixture.path));
  EXPECT_OK(CheckGgufSettings(gguf.metadata));
  EXPECT_OK(CheckGgufText(gguf.metadata));
}

TEST_P(GgufTest, ScoresAsTransformersDoesWithTheDecodedWeights) {
  const auto model = model::Load(fixture.path, "reference", {.kv_type = KvType::kF32});
  EXPECT_THAT(model::Score(*model, fixture.tokens, 37),
              Pointwise(FloatNear(1e-4), fixture.logprobs));
}

constexpr std::array kFixturesOfTypes = {"llama", "low_bits", "scaled"};

TEST(GgufFixturesTest, HaveEveryType) {
  std::set<const GgmlType*> types;
  for (const char* fixture : kFixturesOfTypes) {
    ASSERT_OK_AND_ASSIGN(const Gguf gguf, Gguf::Open(GgufFixture(fixture).path));
    for (const auto& [name, tensor] : gguf.tensors) types.insert(tensor.type);
  }
  for (uint32_t id = 0; id < 100; ++id) {
    const absl::StatusOr<const GgmlType*> type = FindGgmlType(id);
    EXPECT_TRUE(!type.ok() || types.contains(*type)) << id;
  }
}

TEST(GgufTextTest, GivesTheIdsOfTheOriginalTokenizer) {
  for (const char* name : {"llama", "mistral", "qwen2", "olmoe", "granitemoe", "gemma2", "gpt2"}) {
    const GgufFixture fixture(name);
    ASSERT_OK_AND_ASSIGN(const text::ModelText text, TextOf(fixture.path));
    const text::Tokenizer& tokenizer = text.tokenizer();
    for (const Json& pair : fixture.expected.at("encodings")) {
      EXPECT_EQ(Require(tokenizer.Encode(pair[0].get<std::string>())),
                pair[1].get<std::vector<int32_t>>())
          << name << ": " << pair[0];
    }
    const std::string sample = " the caf\u00e9   \"of\" \\ \U0001F600\n";
    EXPECT_EQ(
        Require(tokenizer.Decode(Require(tokenizer.Encode(sample)), {.skip_special_tokens = true})),
        sample);
  }
}

TEST(GgufTextTest, HasItsTemplateItsEndingsAndNoTextForPadding) {
  ASSERT_OK_AND_ASSIGN(const text::ModelText text, TextOf(GgufFixture("qwen2").path));
  const text::Tokenizer& tokenizer = text.tokenizer();
  const text::Chat chat = {.messages = {{.role = "user", .content = "Hello"}}};
  EXPECT_EQ(
      Require(text.EncodeChat(chat)),
      Require(tokenizer.Encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")));
  EXPECT_THAT(text.defaults().eos_ids,
              ElementsAre(tokenizer.FindToken("<|endoftext|>"), tokenizer.FindToken("<|im_end|>")));
  EXPECT_EQ(tokenizer.FindToken("</think>"), tokenizer.size() - 1);
}

TEST(GgufContainerTest, NamesWhatIsNoFileThatWeRead) {
  const auto start_with = [](size_t at, const std::string& bytes) {
    return Edited("gpt2").Overwrite(at, bytes).Load();
  };
  EXPECT_OK(start_with(4, BytesOf(2)));
  EXPECT_THAT(start_with(0, "version https://git-lfs.github.com"), IsInvalid("Git LFS"));
  EXPECT_THAT(start_with(0, "<!DOCTYPE html>"), IsInvalid("not a GGUF file"));
  EXPECT_THAT(start_with(0, "tjgg"), IsInvalid("GGML"));
  EXPECT_THAT(start_with(4, BytesOf(1)), IsUnsupported("version 1"));
  EXPECT_THAT(start_with(4, BytesOf(3 << 24)), IsUnsupported("big-endian"));
  EXPECT_THAT(start_with(8, BytesOf(INT64_MAX)), IsInvalid("tensors"));
  EXPECT_THAT(start_with(16, BytesOf(INT64_MAX)), IsInvalid("keys"));
  EXPECT_THAT(start_with(24, BytesOf(UINT64_MAX)), IsError(StatusCode::kDataLoss, "cut off"));
}

TEST(GgufContainerTest, SaysThatAFileIsCutOffWhereverItIs) {
  const std::string whole = Edited("gpt2").bytes();
  const TempFolder folder;
  for (size_t size = 0; size < whole.size() - 32; size += 1 + size / 50) {
    EXPECT_THAT(Gguf::Open(folder.Write("cut.gguf", whole.substr(0, size))),
                IsError(StatusCode::kDataLoss, "cut off"))
        << size;
  }
}

TEST(GgufContainerTest, ChecksEachTensor) {
  // A matrix's name is followed by its rank, two dimensions, its type and its offset.
  const auto with = [](size_t skip, const std::string& bytes) {
    return Edited("gpt2").After("token_embd.weight", skip, bytes).Load();
  };
  EXPECT_THAT(with(0, BytesOf(5)), IsInvalid("dimensions"));
  EXPECT_THAT(with(4, BytesOf<int64_t>(33)), IsInvalid("Q8_0 blocks"));
  EXPECT_THAT(with(4, BytesOf<int64_t>(0)), IsInvalid("empty"));
  EXPECT_THAT(with(4, BytesOf(1L << 32) + BytesOf(1L << 32)), IsInvalid("too large"));
  EXPECT_THAT(with(20, BytesOf(15)), IsUnsupported("\"token_embd.weight\": the type Q8_K"));
  EXPECT_THAT(with(20, BytesOf(142)), IsUnsupported("the type 142"));
  EXPECT_THAT(with(24, BytesOf<int64_t>(-32)), IsInvalid("offset"));
  EXPECT_THAT(Edited("gpt2").Set("general.alignment", Number(0)).Load(), IsInvalid("alignment"));
  const std::string up = "blk.0.ffn_up.weight";
  EXPECT_THAT(Edited("gpt2").Rename(up, "blk.1.ffn_up.weight").Load(), IsInvalid("twice"));
  EXPECT_THAT(Edited("gpt2").Rename(up, "blk.0.ssm_in.weight").Load(), IsUnsupported("ssm_in"));
}

TEST(GgufContainerTest, RefusesAScaleThatIsNoNumberInEveryType) {
  for (const char* fixture : kFixturesOfTypes) {
    ASSERT_OK_AND_ASSIGN(const Gguf gguf, Gguf::Open(GgufFixture(fixture).path));
    for (const auto& [name, tensor] : gguf.tensors) {
      if (tensor.shape.size() == 1 && !name.ends_with(".scale")) continue;
      const size_t at = tensor.data.data() - gguf.files[0].bytes().data();
      EXPECT_THAT(Edited(fixture).Overwrite(at, std::string(tensor.type->bytes, '\xFF')).Load(),
                  IsInvalid("the tensor model."))
          << name << " of " << tensor.type->name;
    }
  }
}

TEST(GgufContainerTest, NamesTheForksTypeThatHasTheNumberOfQ20) {
  // Q1_0 takes less than Q2_0, as groups of 128 do.
  EXPECT_THAT(Edited("low_bits").After("blk.1.attn_output.weight", 20, BytesOf(42)).Load(),
              IsUnsupported("groups of 128"));
}

TEST(GgufWeightsTest, AScaleNeedsAQuantizedWeightOfItsShape) {
  const auto with = [](const std::string& name, const std::string& other) {
    return Edited("scaled").Rename(name, other).Load();
  };
  EXPECT_THAT(with("blk.0.attn_k.scale", "blk.7.attn_k.scale"), IsUnsupported("blk.7.attn_k"));
  EXPECT_THAT(with("blk.0.ffn_up_exps.scale", "blk.0.attn_q_norm.scale"),
              IsUnsupported("only a quantized tensor"));
  // A vector's name is followed by its rank and its size.
  EXPECT_THAT(Edited("scaled").After("blk.0.ffn_up_exps.scale", 4, BytesOf(2L)).Load(),
              IsInvalid("a vector of 3 F32"));
  EXPECT_THAT(Require(OpenCheckpoint(GgufFixture("scaled").path)).notes,
              ElementsAre(testing::HasSubstr("(8 stored scales)")));
}

TEST(GgufWeightsTest, AFusedTensorMustHoldItsPartsAndBeTheirOnlyCopy) {
  const auto open = [](const Edited& file) { return OpenCheckpoint(file.path()).status(); };
  EXPECT_THAT(open(Edited("fused_qkv").Set("llama.attention.head_count_kv", Number(3))),
              IsInvalid("cannot hold q, k and v"));
  EXPECT_THAT(open(Edited("fused_qkv").Rename("blk.0.ffn_up.weight", "blk.0.attn_v.weight")),
              IsInvalid("both alone and fused"));
}

TEST(GgufContainerTest, OpensASplitModelFromAnyShardAndNamesOneThatIsWrong) {
  const TempFolder folder;
  fs::copy(FixturePath("gguf/qwen2"), folder.path());
  const auto shard = [&](int number) {
    return folder.path() / absl::StrFormat("model-%05d-of-00003.gguf", number);
  };
  EXPECT_OK(model::TryLoad(shard(2), "reference"));
  fs::rename(shard(3), folder.path() / "other.gguf");
  EXPECT_THAT(Gguf::Open(shard(1)), IsError(StatusCode::kNotFound, shard(3).string()));
  EXPECT_THAT(Gguf::Open(folder.path() / "other.gguf"), IsInvalid("one of 3 shards"));
  fs::rename(shard(2), shard(3));
  fs::rename(folder.path() / "other.gguf", shard(2));
  EXPECT_THAT(Gguf::Open(shard(1)), IsInvalid("is not shard 2 of 3"));
}

TEST(GgufContainerTest, TakesAFileOfAnyNameOrAFoldersOnlyModel) {
  const TempFolder folder;
  const std::string bytes = Edited("gpt2").bytes();
  const auto resolve = [](const fs::path& path) { return hub::ResolveModel(path.string(), {}); };
  EXPECT_OK(model::TryLoad(Require(resolve(folder.Write("sha256-0123", bytes))), "reference"));
  const fs::path model = folder.Write("m-Q8_0.gguf", bytes);
  folder.Write("mmproj-F16.gguf", "");
  folder.Write("config.json", "{}");
  EXPECT_EQ(Require(resolve(folder.path())), model);
  folder.Write("m-Q4_0.gguf", bytes);
  EXPECT_THAT(resolve(folder.path()), IsInvalid("(Q4_0, Q8_0)"));
  folder.Write("model.safetensors", "");
  EXPECT_EQ(Require(resolve(folder.path())), folder.path());
}

TEST(GgufConfigTest, RefusesWhatWouldChangeTheMathematics) {
  const auto with = [](const std::string& key, const std::string& value) {
    return Edited("mistral").Set(key, value).Load();
  };
  EXPECT_THAT(with("general.architecture", Text("mamba")), IsUnsupported("\"mamba\""));
  EXPECT_THAT(with("general.type", Text("adapter")), IsInvalid("\"adapter\""));
  for (const char* key : {"llama.attention.max_alibi_bias", "llama.logit_scale",
                          "llama.rope.scaling.attn_factor", "prism.hadamard.version"}) {
    EXPECT_THAT(with(key, Real(8)), IsUnsupported(key));
  }
  EXPECT_OK(with("llama.attention.max_alibi_bias", Real(0)));
  EXPECT_OK(with("llama.expert_count", Number(0)));
  EXPECT_OK(with("someone.comment", Text("made by someone")));
  EXPECT_THAT(with("llama.attention.causal", Number(0)), IsUnsupported("causal"));
  EXPECT_THAT(with("llama.attention.value_length", Number(8)), IsUnsupported("values of 8"));
  EXPECT_THAT(with("llama.rope.scaling.type", Text("ntk")), IsUnsupported("\"ntk\""));
  EXPECT_THAT(with("llama.rope.scaling.type", Text("longrope")), IsInvalid("rope_factors_short"));
  EXPECT_THAT(with("llama.rope.dimension_count", Number(8)), IsInvalid("dimension_count"));
  EXPECT_THAT(with("llama.attention.head_count", Number(0)), IsInvalid("head_count"));
  EXPECT_THAT(with("llama.block_count", Text("2")), IsInvalid("block_count"));
  EXPECT_THAT(with("llama.rope.freq_base", Real(NAN)), IsInvalid("freq_base"));
}

TEST(GgufConfigTest, FollowsKeysThatTheFixturesLack) {
  Edited llama("mistral");
  llama.Set("llama.attention.sliding_window", Number(16)).Set("llama.rope.scale_linear", Real(2));
  EXPECT_OK(llama.Load());
  EXPECT_EQ(llama.Config()["model_type"], "mistral");
  EXPECT_EQ(llama.Config()["rope_scaling"]["factor"], 2);
  Edited gemma("gemma3");
  gemma.Set("gemma3.attention.sliding_window_pattern", Number(2));
  EXPECT_EQ(gemma.Config()["layer_types"][1], "full_attention");
  gemma.Set("gemma3.block_count", Number(62)).Set("gemma3.embedding_length", Number(336));
  EXPECT_EQ(gemma.Config()["query_pre_attn_scalar"], 168);
  gemma.Rename("gemma3.rope.freq_base", "_emma3.rope.freq_base");
  EXPECT_EQ(gemma.Config()["rope_theta"], 1e6);
  EXPECT_THAT(gemma.Set("gemma3.rope.global.freq_base", Real(1e6)).Load(), IsUnsupported("Ollama"));
}

TEST(GgufConfigTest, TellsYarnsMultiplierFromItsWholeMagnitude) {
  for (const char* name : {"yarn_multiplier", "yarn_magnitude"}) {
    const GgufFixture fixture(name);
    const auto model = model::Load(fixture.path, "reference", {.kv_type = KvType::kF32});
    EXPECT_THAT(model::Score(*model, fixture.tokens, 37),
                Pointwise(FloatNear(1e-4), fixture.logprobs))
        << name;
  }
  // The qwen3 fixture has the usual magnitude, which a multiplier of 1 leaves.
  const GgufFixture usual("qwen3");
  Edited file("qwen3");
  file.Set("qwen3.rope.scaling.yarn_attn_factor", Real(1));
  EXPECT_EQ(file.Config()["rope_scaling"]["attention_factor"], 1);
  file.Set("qwen3.rope.scaling.yarn_ext_factor", Real(1));
  EXPECT_THAT(model::Score(*model::Load(file.path(), "reference", {.kv_type = KvType::kF32}),
                           usual.tokens, 37),
              Pointwise(FloatNear(1e-4), usual.logprobs));
}

using Ids = std::vector<int32_t>;

// Its tags are typed "normal", and its template has no BOS token. The expected ids are llama.cpp's.
class GgufChatTest : public testing::Test {
 protected:
  Ids ChatIds(const std::string& template_start) const {
    text::TextDocuments documents = {.files = Require(ReadGgufTextFiles(fixture.path))};
    documents.SetChatTemplate(template_start + documents.files.at("chat_template.jinja"));
    return Require(Require(text::ModelText::Parse(documents)).EncodeChat(chat));
  }

  static bool Ends(const Edited& file, const char* token) {
    const text::ModelText text = Require(TextOf(file.path()));
    return std::ranges::binary_search(text.defaults().eos_ids,
                                      text.tokenizer().FindToken(token).value());
  }

  const GgufFixture fixture{"chat"};
  const text::ModelText text = Require(TextOf(fixture.path));
  const text::Chat chat = {.messages = {{"user", "Hello"}}};
};

TEST_F(GgufChatTest, AChatStartsWithOneBosToken) {
  EXPECT_EQ(Require(text.EncodeChat(chat)), fixture.expected.at("chat").get<Ids>());
  EXPECT_EQ(ChatIds("{{ bos_token }}"), fixture.expected.at("chat_with_bos").get<Ids>());
  EXPECT_EQ(std::ranges::count(ChatIds("\n{{ bos_token }}"), 1), 1);
  EXPECT_EQ(ChatIds("text{{ bos_token }}").front(), 1);

  Edited bare("chat");
  bare.Set("tokenizer.ggml.add_bos_token", Number(0));
  EXPECT_THAT(Require(Require(TextOf(bare.path())).EncodeChat(chat)),
              testing::Not(testing::Contains(1)));
}

TEST_F(GgufChatTest, APromptThatSpellsTheBosTokenGetsNoSecond) {
  EXPECT_EQ(Require(text.tokenizer().Encode("<s>Hello")), fixture.expected.at("prompt").get<Ids>());
  EXPECT_EQ(Require(text.tokenizer().Encode("Hello")), fixture.expected.at("prompt").get<Ids>());
}

TEST_F(GgufChatTest, EndsAtTheTokensThatLlamaCppDoesAndPrintsNone) {
  const Ids endings = fixture.expected.at("endings").get<Ids>();
  EXPECT_EQ(text.defaults().eos_ids, endings);
  EXPECT_EQ(Require(text.tokenizer().Decode(endings, {.skip_special_tokens = true})), "");
}

TEST_F(GgufChatTest, EndsAtATokenThatAKeyNames) {
  const uint32_t tag = text.tokenizer().FindToken("<|other|>").value();
  EXPECT_FALSE(Ends(Edited("chat"), "<|other|>"));
  for (const char* role : {"eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"}) {
    Edited file("chat");
    file.Set(absl::StrFormat("tokenizer.ggml.%s_token_id", role), Number(tag));
    EXPECT_TRUE(Ends(file, "<|other|>")) << role;
    EXPECT_THAT(Require(Require(TextOf(file.path())).tokenizer().Encode("<|other|>")),
                ElementsAre(1, tag));
  }
}

TEST_F(GgufChatTest, PlainTextWithARoleStaysText) {
  Edited file("chat");
  file.Set("tokenizer.ggml.bos_token_id", Number(text.tokenizer().FindToken("e").value()));
  const auto encode = [](const text::ModelText& model) {
    return Require(model.tokenizer().Encode("the server", {.add_special_tokens = false}));
  };
  EXPECT_EQ(encode(Require(TextOf(file.path()))), encode(text));
}

TEST_F(GgufChatTest, GoesOnAfterAnHtmlTagOrTheEndOfAHarmonyMessage) {
  Edited harmony("chat");
  EXPECT_FALSE(Ends(harmony.Rename("<|other|>", "<|calls|>"), "<|end|>"));
  EXPECT_TRUE(Ends(harmony, "<|calls|>"));

  // As in Gemma, whose EOS token is <eos>.
  Edited html("chat");
  html.Rename("</s>", "<$s>").Rename("<tb>", "</s>");
  EXPECT_FALSE(Ends(html, "</s>"));
  EXPECT_TRUE(Ends(html.Set("tokenizer.chat_template", Text("{{ messages }}</s>")), "</s>"));
}

TEST(GgufTextTest, RefusesRulesThatItDoesNotKnowAndFollowsTheOthers) {
  const auto with = [](const char* name, const std::string& key, const std::string& value) {
    return TextOf(Edited(name).Set(key, value).path());
  };
  EXPECT_THAT(with("olmoe", "tokenizer.ggml.pre", Text("viking")), IsUnsupported("\"viking\""));
  EXPECT_THAT(with("olmoe", "tokenizer.ggml.pre", Text("default")), IsUnsupported("convert"));
  EXPECT_THAT(with("olmoe", "tokenizer.ggml.model", Text("bert")), IsUnsupported("\"bert\""));
  EXPECT_THAT(with("olmoe", "tokenizer.ggml.eos_token_id", Number(9999)), IsInvalid("eos_token"));
  for (const char* rules : {"tekken", "gpt-4o", "dbrx", "deepseek-coder"}) {
    const text::Tokenizer tokenizer =
        Require(with("llama", "tokenizer.ggml.pre", Text(rules))).tokenizer();
    const std::vector ids = Require(tokenizer.Encode("It's 1234", {.add_special_tokens = false}));
    EXPECT_EQ(Require(tokenizer.Decode(ids)), "It's 1234") << rules;
  }

  const auto encode = [&](const std::string& key, const std::string& value) {
    const text::ModelText text = Require(with("mistral", "tokenizer.ggml." + key, value));
    return Require(text.tokenizer().Decode(Require(text.tokenizer().Encode("a</s>b"))));
  };
  EXPECT_EQ(encode("add_bos_token", Number(0)), "a</s> b");
  EXPECT_EQ(encode("add_eos_token", Number(1)), "<s> a</s> b</s>");
  EXPECT_EQ(encode("add_space_prefix", Number(0)), "<s>a</s>b");
  EXPECT_EQ(encode("metaspace.prepend_scheme", Text("first")), "<s> a</s>b");

  const text::GenerationDefaults defaults =
      Require(with("mistral", "general.sampling.temp", Real(0.6F))).defaults();
  EXPECT_TRUE(defaults.sample);
  EXPECT_EQ(defaults.settings["temperature"], 0.6F);

  const std::string suppressed = List(GgufValueType::kI32, {BytesOf<int32_t>(7)});
  EXPECT_THAT(
      Require(with("mistral", "tokenizer.ggml.suppress_tokens", suppressed)).defaults().ignored,
      ElementsAre("suppress_tokens"));
}

// The words are those of `tokenizers`, with each model's own pre-tokenizer.
TEST(GgufTextTest, SplitsWordsAsDeepSeekAndQwenDo) {
  const auto words = [](const char* rules, std::string_view text) {
    const auto files =
        Require(ReadGgufTextFiles(Edited("llama").Set("tokenizer.ggml.pre", Text(rules)).path()));
    std::string found;
    EXPECT_OK(Require(text::ParseTokenizerFile(files.at("tokenizer.json")))
                  .pipeline.pre_tokenizer.ForEachWord(
                      text, true, [&](std::string_view word) { found.append(word).append("/"); }));
    return found;
  };
  EXPECT_EQ(words("deepseek-llm", "It's  \u00e9t\u00e9 12+=\u4f60\u597d\u3002\u10d0a \u00a7  \n"),
            "It/'/s/ / \u00e9/t/\u00e9/ /1/2/+=/\u4f60\u597d/\u3002/\u10d0/a/ \u00a7/  /\n/");
  EXPECT_EQ(words("qwen35", "\u0915\u093f\u0924 12"), "\u0915\u093f\u0924/ /1/2/");
  EXPECT_EQ(words("qwen2", "\u0915\u093f\u0924 12"), "\u0915/\u093f\u0924/ /1/2/");
  // Quadratic time would take minutes.
  const std::string spaces(1 << 20, ' ');
  EXPECT_TRUE(words("deepseek-llm", spaces + "1") == spaces + "/1/");
}

std::vector<size_t> WordLengths(const std::string& tokenizer_json, std::string_view text) {
  std::vector<size_t> lengths;
  EXPECT_OK(Require(text::ParseTokenizerFile(tokenizer_json))
                .pipeline.pre_tokenizer.ForEachWord(
                    text, true, [&](std::string_view word) { lengths.push_back(word.size()); }));
  return lengths;
}

TEST(GgufTextTest, EachFamilySplitsAsTokenizersDoesByNameAndFromItsOwnFile) {
  const Json cases = Require(ReadJsonObject(FixturePath("text/words.json")));
  const std::string sample = cases.at("texts")[0];
  ASSERT_FALSE(cases.at("families").empty());
  for (const Json& family : cases.at("families")) {
    const std::string name = family.at("name");
    const std::string named =
        Require(ReadGgufTextFiles(Edited("llama").Set("tokenizer.ggml.pre", Text(name)).path()))
            .at("tokenizer.json");
    Json own = Json::parse(named);
    own["pre_tokenizer"] = family.at("pre_tokenizer");
    for (const std::string& file : {named, own.dump()}) {
      EXPECT_EQ(WordLengths(file, sample), family.at("lengths").get<std::vector<size_t>>()) << name;
      // A repeated group takes stack for each repeat.
      for (const char letter : {'a', 'A', '\n'}) {
        EXPECT_THAT(WordLengths(file, std::string(100'000, letter)), ElementsAre(100'000)) << name;
      }
    }
  }
}

TEST(GgufTextTest, RestoresWhatTheNameOfAFamilysRulesLeavesOut) {
  const auto rules = [](const char* architecture, const char* name) {
    Edited file("gpt2");
    file.Set("general.architecture", Text(architecture)).Set("tokenizer.ggml.pre", Text(name));
    return Require(FindGgufPreTokenizer(Require(Gguf::Open(file.path())).metadata, {}));
  };
  EXPECT_TRUE(rules("qwen35moe", "qwen35").nfc);
  EXPECT_FALSE(rules("qwen2", "qwen35").nfc);
  EXPECT_TRUE(rules("smollm3", "smaug-bpe").ignore_merges);
  EXPECT_TRUE(rules("gpt-oss", "gpt-4o").ignore_merges);
  EXPECT_FALSE(rules("phi3", "gpt-4o").ignore_merges);
  EXPECT_EQ(rules("granite", "refact").names.front(), "gpt-2");
}

TEST(GgufTextTest, GivesGemma4sIdsAfterABosTokenWhateverTheFileSays) {
  const Json original = Require(ReadJsonObject(FixturePath("text/gemma4/tokenizer.json")));
  const text::Tokenizer known =
      Require(text::Tokenizer::Load(FixturePath("text/gemma4/tokenizer.json")));
  std::vector<std::string> tokens(known.size());
  std::vector<std::string> types(known.size());
  const auto add = [&](size_t id, const std::string& token, int32_t type) {
    tokens.at(id) = Counted(token);
    types.at(id) = BytesOf(type);
  };
  for (const auto& [token, id] : original["model"]["vocab"].items())
    add(id, token, token.starts_with("<0x") ? GgufVocabulary::kByte : GgufVocabulary::kNormal);
  for (const Json& token : original["added_tokens"])
    add(token["id"], token["content"], GgufVocabulary::kControl);
  std::vector<std::string> merges;
  for (const std::vector<std::string> pair : original["model"]["merges"])
    merges.push_back(Counted(absl::StrJoin(pair, " ")));
  const int32_t bos = known.FindToken("<bos>").value();

  Edited file("gemma2");
  file.Set("tokenizer.ggml.model", Text("gemma4"))
      .Set("tokenizer.ggml.tokens", List(GgufValueType::kString, tokens))
      .Set("tokenizer.ggml.token_type", List(GgufValueType::kI32, types))
      .Set("tokenizer.ggml.merges", List(GgufValueType::kString, merges))
      .Set("tokenizer.ggml.bos_token_id", Number(bos))
      .Set("tokenizer.ggml.add_bos_token", Number(0));
  const text::Tokenizer tokenizer = Require(TextOf(file.path())).tokenizer();
  const Json expected = Require(ReadJsonObject(FixturePath("text/gemma4/expected.json")));
  for (const Json& sample : expected.at("texts")) {
    Ids ids = sample.at("ids");
    ids.insert(ids.begin(), bos);
    const std::string text = sample.at("text");
    EXPECT_EQ(Require(tokenizer.Encode(text)), ids) << text;
    EXPECT_EQ(Require(tokenizer.Decode(ids, {.skip_special_tokens = true})),
              sample.value("decoded", text));
  }
}

TEST(GgufTextTest, KnowsAVocabularyByAControlTokenIfTheFileNamesNoRules) {
  Edited file("llama");
  const Gguf gguf = Require(Gguf::Open(file.Set("tokenizer.ggml.pre", Text("default")).path()));
  const auto rules = [&](size_t id, std::string_view token) -> absl::StatusOr<std::string_view> {
    GgufVocabulary vocabulary = {.tokens = std::vector<std::string_view>(id + 1)};
    vocabulary.tokens[id] = token;
    ASSIGN_OR_RETURN(const GgufPreTokenizer found, FindGgufPreTokenizer(gguf.metadata, vocabulary));
    return found.names.front();
  };
  const char* deepseek = "<\uFF5Cbegin\u2581of\u2581sentence\uFF5C>";
  EXPECT_EQ(Require(rules(32013, deepseek)), "deepseek-coder");
  EXPECT_EQ(Require(rules(100000, deepseek)), "deepseek-llm");
  EXPECT_EQ(Require(rules(100000, "<|startofpiece|>")), "gpt-2");
  EXPECT_EQ(Require(rules(128000, "<|begin_of_text|>")), "llama-bpe");
  EXPECT_THAT(rules(0, deepseek), IsUnsupported("convert"));
}

}  // namespace
}  // namespace bitsift::checkpoint
