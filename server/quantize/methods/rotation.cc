#include "server/quantize/methods/rotation.h"

#include <algorithm>
#include <numbers>

#include "kernels/random.h"

namespace bitsift::quantizer {
namespace {

// `blocks` are those that turn, counted in the rotation's size. Empty: all.
std::optional<checkpoint::BasisStep> RotationStep(const Rotation& rotation, Indexes blocks) {
  if (!rotation.seed) return std::nullopt;
  return checkpoint::BasisStep{.kind = checkpoint::BasisStep::Kind::kRotate,
                               .indexes = std::move(blocks),
                               .size = rotation.matrix.rows(),
                               .seed = *rotation.seed};
}

void NoteRotatedInputs(const Rotation& rotation, checkpoint::BasisSteps& inputs) {
  if (const std::optional<checkpoint::BasisStep> step = RotationStep(rotation, {}))
    inputs.push_back(std::make_shared<const checkpoint::BasisStep>(*step));
}

// Scales the columns, and turns each row. A band at a time, as an embedding is large.
void RotateRows(const Matrix& rotation, const Row& gains, QuantMatrix& matrix, ThreadPool& pool) {
  constexpr int64_t kBandRows = 4096;
  QuantMatrix result({Codec::kF32}, matrix.rows(), matrix.columns());
  for (int64_t first = 0; first < matrix.rows(); first += kBandRows) {
    const QuantMatrix band = matrix.Rows(first, std::min(kBandRows, matrix.rows() - first));
    const Matrix turned = MatMul(ScaleColumns(Decode(band), gains), rotation, pool);
    const QuantMatrix view = ViewOf(turned);
    for (int64_t row = 0; row < band.rows(); ++row) result.CopyRow(first + row, view, row);
  }
  matrix = std::move(result);
}

// `readers` all read the output of `normed`'s norm, whose own matrices are among them.
void RotateReaders(const Rotation& rotation, HostModule& normed,
                   const std::vector<HostModule*>& readers, ThreadPool& pool) {
  const Row gains = AsRow(normed.norm_weight);
  const bool moves_bias = !normed.norm_bias.empty() && !normed.bias.empty();
  checkpoint::BasisSteps steps;
  if (moves_bias)
    steps.push_back(StepOfValues(checkpoint::BasisStep::Kind::kFoldBias, AsRow(normed.norm_bias)));
  steps.push_back(StepOfValues(checkpoint::BasisStep::Kind::kScale, gains));
  NoteRotatedInputs(rotation, steps);
  for (HostModule* reader : readers) {
    for (const auto& step : steps) reader->NoteInputStep(step);
    int64_t first_row = 0;
    for (std::vector<QuantMatrix>& stack : reader->stacks) {
      for (QuantMatrix& matrix : stack) {
        for (int64_t row = 0; moves_bias && row < matrix.rows(); ++row)
          reader->bias[first_row++] += Decode(matrix, {row}).row(0).dot(AsRow(normed.norm_bias));
        RotateRows(rotation.matrix, gains, matrix, pool);
      }
    }
  }
  if (moves_bias) {
    AsRow(normed.norm_bias).setZero();
  } else if (!normed.norm_bias.empty()) {
    const Matrix unscaled = AsRow(normed.norm_bias).cwiseQuotient(gains);
    AsRow(normed.norm_bias) = MatMul(unscaled, rotation.matrix, pool);
  }
  AsRow(normed.norm_weight).setOnes();
}

// Multiplies the module's outputs by `rotation`.
void RotateWriter(const Rotation& rotation, HostModule& module, ThreadPool& pool) {
  const Matrix inverse = rotation.matrix.transpose();
  for (size_t slice = 0; slice < module.stacks[0].size(); ++slice) {
    QuantMatrix& matrix = module.stacks[0][slice];
    matrix = CopyOf(MatMul(inverse, Decode(matrix), pool));
    module.changes[{0, slice}].output_rotation = RotationStep(rotation, {0});
  }
  // Each expert has a bias of its own.
  const int64_t size = rotation.matrix.rows();
  Eigen::Map<Matrix> biases(module.bias.data(), std::ssize(module.bias) / size, size);
  if (!module.bias.empty()) biases = MatMul(biases, rotation.matrix, pool);
}

// The values are the last outputs of their stack, whether or not they have it to themselves.
void RotateValueRows(const Rotation& rotation, const model::AttentionSpec& attention,
                     HostModule& qkv, ThreadPool& pool) {
  const int64_t size = attention.head_size;
  const Matrix inverse = rotation.matrix.transpose();
  const size_t stack = ValueStack(qkv);
  Matrix values = Decode(qkv.stacks[stack][0]);
  Indexes heads;
  for (int64_t back = attention.kv_width(); back > 0; back -= size) {
    heads.push_back((values.rows() - back) / size);
    auto head = values.middleRows(values.rows() - back, size);
    head = MatMul(inverse, head, pool);
    if (qkv.bias.empty()) continue;
    auto bias = AsRow(qkv.bias).segment(std::ssize(qkv.bias) - back, size);
    bias = MatMul(bias, rotation.matrix, pool);
  }
  qkv.stacks[stack][0] = CopyOf(values);
  qkv.changes[{stack, 0}].output_rotation = RotationStep(rotation, heads);
}

}  // namespace

// Hartley's matrix is orthogonal at every size, and nearly as flat as Hadamard's. Its rows get
// random signs, and a reflection then takes the image of the ones back to them.
Matrix RandomRotation(int64_t size, uint64_t seed) {
  Row wave(size);
  for (int64_t i = 0; i < size; ++i) {
    const double angle = 2 * std::numbers::pi * i / size;
    wave[i] = (std::cos(angle) + std::sin(angle)) / std::sqrt(size);
  }
  Matrix rotation(size, size);
  for (int64_t row = 0; row < size; ++row) {
    const float sign = RandomBits(seed, row) % 2 == 0 ? 1 : -1;
    for (int64_t column = 0; column < size; ++column)
      rotation(row, column) = sign * wave[row * column % size];
  }
  const Row mirror = (rotation.colwise().sum() - Row::Ones(size)).normalized();
  for (auto row : rotation.rowwise()) row -= 2 * row.dot(mirror) * mirror;
  return rotation;
}

bool CanRotateResidual(const model::ModelSpec& spec) {
  return std::ranges::all_of(spec.layers, [](const model::LayerSpec& layer) {
    return layer.wiring == model::Wiring::kPreNorm || layer.wiring == model::Wiring::kParallel;
  });
}

bool CanRotateValues(const model::AttentionSpec& attention) {
  using Gate = model::AttentionSpec::Gate;
  return !attention.values_from_keys &&
         (attention.gate == Gate::kNone || attention.gate == Gate::kEachHead);
}

void RotateBlock(const Rotation& rotation, const model::LayerLayout& layout, size_t block,
                 HostModules& layer, ThreadPool& pool) {
  const model::BlockModules& place = layout.blocks[block];
  std::vector<HostModule*> readers;
  for (int i = place.first; i < place.first + place.count; ++i) {
    const model::ModuleRole role = layout.modules[i].role;
    if (role == model::ModuleRole::kReadsResidual || role == model::ModuleRole::kRouter)
      readers.push_back(&layer[i]);
    if (role == model::ModuleRole::kWritesResidual) RotateWriter(rotation, layer[i], pool);
  }
  RotateReaders(rotation, layer[place.normed()], readers, pool);
}

void RotateEnds(const Rotation& rotation, HostModules& ends, ThreadPool& pool) {
  for (const int table : {model::kTokenTable, model::kPositionTable}) {
    for (std::vector<QuantMatrix>& stack : ends[table].stacks) {
      RotateRows(rotation.matrix, Row::Ones(rotation.matrix.rows()), stack[0], pool);
      NoteRotatedInputs(rotation, ends[table].changes[{0, 0}].inputs);
    }
  }
  HostModule& head = ends[model::kLmHead];
  if (head.stacks.empty()) return AddMixer(rotation, ends, pool);
  RotateReaders(rotation, head, {&head}, pool);
}

void AddMixer(const Rotation& rotation, HostModules& ends, ThreadPool& pool) {
  // The mixer starts as the rotation into the embedding's new basis.
  HostModule& mixer = ends[model::kHeadMixer];
  std::swap(mixer, ends[model::kLmHead]);
  mixer.stacks.emplace_back().push_back(CopyOf(rotation.matrix.transpose()));
  mixer.changes[{0, 0}].output_rotation = RotationStep(rotation, {0});
  mixer.bias.resize(mixer.norm_bias.size());
  RotateReaders(rotation, mixer, {&mixer}, pool);
}

void RotateValues(const Rotation& rotation, const model::AttentionSpec& attention,
                  const model::BlockModules& block, HostModules& layer, ThreadPool& pool) {
  const int64_t size = attention.head_size;
  // A layer that reads another's cache finds values that the same rotation has turned.
  if (!attention.kv_layer) RotateValueRows(rotation, attention, layer[block.reader], pool);

  HostModule& projection = layer[block.writer];
  NoteRotatedInputs(rotation, projection.changes[{0, 0}].inputs);
  QuantMatrix& stored = projection.stacks[0][0];
  Matrix output = Decode(stored);
  for (int64_t first = 0; first < output.cols(); first += size)
    output.middleCols(first, size) = MatMul(output.middleCols(first, size), rotation.matrix, pool);
  stored = CopyOf(output);
}

}  // namespace bitsift::quantizer
