#include "server/checkpoint/basis/basis.h"

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "server/checkpoint/basis/conversion.h"
#include "server/checkpoint/safetensors/writing.h"
#include "server/model/families/families.h"
#include "server/model/load/weight_source.h"
#include "server/quantize/methods/algebra.h"
#include "tests/server/quantize/jobs.h"

namespace bitsift::quantizer {
namespace {

// Relative errors. A value of fp12 has 7 bits after its leading one, and so an error of up to 2^-8;
// the rest is for values that are small in their group.
constexpr double kF32Error = 1e-5;
constexpr double kFp12Error = 1.0 / 128;

// Every tensor of a model by name, with a row for each output. A vector is one row.
std::map<std::string, Matrix> TensorsOf(const std::filesystem::path& model) {
  const model::WeightSource source = model::WeightSource::Open(model, {}).value();
  ThreadPool pool(1);
  std::map<std::string, Matrix> tensors;
  for (const model::TensorSpec& spec : source.tensors())
    tensors[spec.name] = Decode(source.Import(spec, pool).value());
  if (source.model().head.tied) tensors["lm_head.weight"] = tensors.at(source.head().name);
  return tensors;
}

std::string BiasName(const std::string& weight) {
  return absl::StrReplaceAll(weight, {{".weight", ".bias"}});
}

// A whole matrix is a delta from zero, with a term for each column.
std::vector<checkpoint::RankOneTerm> TermsOf(const Matrix& matrix) {
  std::vector<checkpoint::RankOneTerm> terms(matrix.cols());
  for (int64_t k = 0; k < matrix.cols(); ++k) {
    terms[k].outputs.assign(matrix.col(k).begin(), matrix.col(k).end());
    terms[k].inputs.resize(matrix.cols());
    terms[k].inputs[k] = 1;
  }
  return terms;
}

Matrix SumOf(const std::vector<checkpoint::RankOneTerm>& terms) {
  Matrix sum = Matrix::Zero(std::ssize(terms[0].outputs), std::ssize(terms[0].inputs));
  for (const checkpoint::RankOneTerm& term : terms) {
    for (int64_t row = 0; row < sum.rows(); ++row) {
      float* values = &sum(row, 0);
      for (const float input : term.inputs) *values++ += term.outputs[row] * input;
    }
  }
  return sum;
}

// Of the worst row or column, since a wrong scale may affect only one.
double WorstError(const Matrix& found, const Matrix& expected) {
  if (found.rows() != expected.rows() || found.cols() != expected.cols()) return INFINITY;
  const Matrix error = found - expected;
  constexpr float kTiny = 1e-20F;  // for rows of zeros
  return std::max(
      (error.rowwise().norm().array() / (expected.rowwise().norm().array() + kTiny)).maxCoeff(),
      (error.colwise().norm().array() / (expected.colwise().norm().array() + kTiny)).maxCoeff());
}

// The conversion is linear. So if it takes each original matrix to the folder's, it takes an
// original plus any delta to the folder's plus the converted delta.
void ExpectRecordMaps(const std::filesystem::path& original, const std::filesystem::path& folder,
                      double tolerance) {
  ASSERT_OK_AND_ASSIGN(const checkpoint::ModelBasis basis, checkpoint::ReadBasis(folder));
  ASSERT_EQ(basis.kind, checkpoint::BasisKind::kRecorded);
  const model::WeightSource source = model::WeightSource::Open(folder, {}).value();
  const auto before = TensorsOf(original);
  const auto after = TensorsOf(folder);
  for (const model::TensorSpec& spec : source.tensors()) {
    if (spec.role == model::TensorRole::kVector) continue;
    SCOPED_TRACE(spec.name);
    const checkpoint::TensorBasis& tensor = basis.tensors.at(spec.name);
    const Matrix whole = tensor.original.empty() ? Matrix(Matrix::Identity(spec.rows, spec.rows))
                                                 : before.at(tensor.original);
    const int64_t rows = spec.rows / std::ssize(tensor.matrices);
    for (int64_t i = 0; i < std::ssize(tensor.matrices); ++i) {
      const checkpoint::MatrixBasis& matrix = tensor.matrices[i];
      ASSERT_EQ(whole.rows(), matrix.rows * std::ssize(tensor.matrices));
      ASSERT_OK_AND_ASSIGN(const checkpoint::ConvertedDelta delta,
                           checkpoint::ConvertDelta(
                               matrix, TermsOf(whole.middleRows(i * matrix.rows, matrix.rows))));
      EXPECT_LT(WorstError(after.at(spec.name).middleRows(i * rows, rows), SumOf(delta.terms)),
                tolerance);
      if (!after.contains(BiasName(spec.name))) {
        EXPECT_THAT(delta.bias, testing::IsEmpty());
        continue;
      }
      // A bias takes the steps of the outputs, and is never rounded. Each expert has a row.
      checkpoint::RankOneTerm term{std::vector<float>(matrix.rows),
                                   std::vector<float>(matrix.columns)};
      if (!tensor.original.empty())
        AsRow(term.outputs) = before.at(BiasName(tensor.original)).row(i);
      Row bias = AsRow(checkpoint::ConvertDelta(matrix, {term}).value().terms[0].outputs);
      if (!delta.bias.empty()) bias += AsRow(delta.bias);
      EXPECT_LE((after.at(BiasName(spec.name)).row(i) - bias).norm(), kF32Error * bias.norm());
    }
  }
}

class BasisTest : public testing::Test {
 protected:
  // With every matrix in `format`.
  static Job JobOf(const std::string& family, const char* method, const std::string& format) {
    Job job = SeededJob(family, method, nullptr, 1);
    job.recipe.rules = {ParseRule("*=" + format).value()};
    job.held_out.clear();
    return job;
  }

  std::filesystem::path Make(Job job) {
    job.output = folder_.path() / std::to_string(made_++);
    warnings_ = QuantizeModel(job).value().report.warnings;
    return job.output;
  }

  static checkpoint::BasisKind KindOf(const std::filesystem::path& model) {
    return checkpoint::ReadBasis(model).value().kind;
  }

  // Leaves the folder as a release that recorded no basis wrote it, to any reader of config.json.
  static void ForgetBasis(const std::filesystem::path& model) {
    Json config = ReadJsonObject(model / "config.json").value();
    ASSERT_EQ(config.erase(checkpoint::kBasisKey), 1);
    ASSERT_OK(checkpoint::WriteWhole(model / "config.json", config.dump()));
  }

  const TempFolder folder_;
  int made_ = 0;
  std::vector<std::string> warnings_;
};

class FamilyBasisTest : public BasisTest, public testing::WithParamInterface<const char*> {};

INSTANTIATE_TEST_SUITE_P(All, FamilyBasisTest, testing::ValuesIn(AllFamilies()),
                         [](const auto& info) { return info.param; });

TEST_P(FamilyBasisTest, TheRecordMapsEveryMatrixAndBias) {
  Job job = JobOf(GetParam(), "rotate,smoothquant", "fp12");
  job.recipe.stages.optional = true;
  job.recipe.seed = ~uint64_t{0};
  job.recipe.pruned_share = 0.25;
  job.recipe.layers = LaterLayers(job.model);
  ExpectRecordMaps(job.model, Make(job), kFp12Error);
}

TEST_F(BasisTest, AwqAloneIsRecorded) {
  const Job job = JobOf("qwen2", "awq", "fp12");
  ExpectRecordMaps(job.model, Make(job), kFp12Error);
}

TEST_F(BasisTest, AnExportRecordsTheHeadThatItUnties) {
  Job job = JobOf("qwen2", "rotate", "f32");
  ASSERT_TRUE(model::ReadModelSpec(job.model)->head.tied);
  job.recipe.container = Container::kCompressedTensors;
  const std::filesystem::path exported = Make(job);
  ExpectRecordMaps(job.model, exported, kF32Error);
  ForgetBasis(exported);
  EXPECT_EQ(KindOf(exported), checkpoint::BasisKind::kUnrecorded);
}

TEST_F(BasisTest, ASecondRunAddsToTheRecord) {
  for (const char* family : {"gpt_neox", "mixtral"}) {
    Job job = JobOf(family, "rotate", "f32");
    const std::filesystem::path original = job.model;
    // An export has no mixer, with which a folder could not be quantized again.
    if (model::ReadModelSpec(original)->head.tied)
      job.recipe.container = Container::kCompressedTensors;
    job.recipe.pruned_share = 0.25;
    job.recipe.layers = ParseKeptLayers("1,").value();
    job.model = Make(job);
    job.recipe.layers = {};
    job.recipe.seed = 1;
    job.model = Make(job);
    ExpectRecordMaps(original, job.model, kF32Error);
    job.recipe = JobOf(family, "round", "fp12").recipe;
    ExpectRecordMaps(original, Make(job), kFp12Error);
  }
}

TEST_F(BasisTest, NoRecordFollowsAnUnrecordedChange) {
  Job job = JobOf("llama", "rotate", "f32");
  job.model = Make(job);
  ForgetBasis(job.model);
  for (const bool rotates : {true, false}) {
    job.recipe.stages.rotate = rotates;
    EXPECT_EQ(KindOf(Make(job)), checkpoint::BasisKind::kUnrecorded);
    EXPECT_THAT(warnings_, testing::Contains(testing::HasSubstr("with no record")));
  }
}

TEST_F(BasisTest, ModelsWithNoRecordAreKnownByTheirSettings) {
  EXPECT_EQ(KindOf(Make(JobOf("llama", "distill,gptq", "int8"))), checkpoint::BasisKind::kOriginal);
  for (const char* model : {"models/llama", "quantized/gptq_act_order", "quantized/modelopt_fp8",
                            "gguf/llama/model.gguf"})
    EXPECT_EQ(KindOf(FixturePath(model)), checkpoint::BasisKind::kOriginal) << model;
  for (const char* model : {"native/v1_gpt2", "native/v1_granitemoe", "quantized/awq",
                            "quantized/modelopt_int4_awq", "quantized/modelopt_int8_smooth"})
    EXPECT_EQ(KindOf(FixturePath(model)), checkpoint::BasisKind::kUnrecorded) << model;
  for (const char* recipe :
       {R"({"stages":["rotate"]})", R"({"stages":["awq","gptq"]})", R"({"stages":["smoothquant"]})",
        R"({"stages":[],"prune":0.5})", R"({"stages":[],"keep_layers":[1]})", "null"})
    EXPECT_TRUE(checkpoint::ChangesBasis(Json::parse(recipe)).value()) << recipe;
}

TEST_F(BasisTest, ADamagedRecordIsRefused) {
  const std::filesystem::path model = Make(JobOf("llama", "rotate", "f32"));
  const std::filesystem::path shard = model / "model-00002-of-00003.safetensors";
  const std::string good = ReadFile(shard).value();
  for (const auto& [from, to] : {std::pair{R"(seed\":0)", R"(seed\":1)"},
                                 std::pair{checkpoint::kBasisKey, "bitsift_other"}}) {
    ASSERT_OK(checkpoint::WriteWhole(shard, absl::StrReplaceAll(good, {{from, to}})));
    EXPECT_THAT(checkpoint::ReadBasis(model),
                IsError(absl::StatusCode::kDataLoss, "records differ"));
  }
}

TEST_F(BasisTest, WeightsThatWereSavedAgainHaveLostTheRecord) {
  const std::filesystem::path model = Make(JobOf("llama", "rotate", "f32"));
  const checkpoint::TensorFiles stored = checkpoint::TensorFiles::Open(model).value();
  ASSERT_OK(checkpoint::WriteSafetensors(model / "model.safetensors", stored.tensors));
  EXPECT_EQ(KindOf(model), checkpoint::BasisKind::kUnrecorded);
}

absl::StatusOr<checkpoint::TensorBases> RecordOfOneStep(const char* step,
                                                        const char* axis = "inputs") {
  return checkpoint::ParseBasisRecord(absl::StrFormat(
      R"({"steps":[%s],"tensors":{"w":{"original":"w","matrices":[{"rows":1,"columns":7,"%s":[0]}]}}})",
      step, axis));
}

TEST(BasisRecordTest, StepsThatDoNotFitAreRefused) {
  for (const auto& [step, message] : std::to_array<std::pair<const char*, const char*>>(
           {{"", "names step 0"},
            {R"({"shear":1})", "expected \"scale\""},
            {R"({"scale":"AACAPw=="})", "does not fit 7 inputs"},
            {R"({"scale":"AACA"})", "F32 values"},
            {R"({"scale":"AACAfw=="})", "not finite"},
            {R"({"keep":[1,1]})", "must ascend"},
            {R"({"keep":[-1]})", "must ascend"},
            {R"({"keep":[7]})", "does not fit"},
            {R"({"rotate":0,"seed":0})", "a rotation needs"},
            {R"({"rotate":3,"seed":0})", "does not fit"},
            {R"({"rotate":7,"seed":0,"blocks":[1]})", "does not fit"}}))
    EXPECT_THAT(RecordOfOneStep(step), IsError(kInvalid, message)) << step;
  EXPECT_THAT(RecordOfOneStep(R"({"fold_bias":"AACAPw=="})", "outputs"),
              IsError(kInvalid, "not of outputs"));
}

// Stored folders rely on these values, which were worked out from the format's definition with
// NumPy.
TEST(BasisRecordTest, ASeedAlwaysMeansTheSameRotation) {
  const checkpoint::MatrixBasis basis =
      RecordOfOneStep(R"({"rotate":7,"seed":7})")->at("w").matrices[0];
  EXPECT_THAT(checkpoint::ConvertDelta(basis, {{{1}, {1, 2, 4, 8, -3, 5, 0}}})->terms[0].inputs,
              testing::Pointwise(testing::FloatNear(1e-5F),
                                 std::array{3.184500F, 0.298739F, 4.879360F, 0.930709F, 7.766377F,
                                            -3.477809F, 3.418124F}));
  EXPECT_THAT(checkpoint::ConvertDelta(basis, {{{1}, {1, 2}}}),
              IsError(kInvalid, "7 inputs, got 1 and 2"));
}

}  // namespace
}  // namespace bitsift::quantizer
