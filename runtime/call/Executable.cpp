#include "runtime/call/Executable.h"

#include "runtime/Fail.h"
#include "runtime/call/Wording.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace treadle::runtime {
namespace {

constexpr int64_t twoTo(int power) { return int64_t{1} << power; }

int64_t inRange(int64_t value, int64_t lowest, int64_t limit, std::string_view what) {
  if (value < lowest || value >= limit)
    fail(ErrorKind::Argument,
         "the call is beyond what the kernel can address: {} is {}, outside "
         "{} to {}",
         what, value, lowest, limit - 1);
  return value;
}

int64_t formulaInRange(int64_t value, int64_t lowest, int64_t limit, const Formula &formula) {
  if (value >= lowest && value < limit)
    return value;
  const std::vector<std::string> tensors = tensorsIn(formula);
  return inRange(value, lowest, limit,
                 tensors.empty() ? formula : "a size or stride of " + listOfNames(tensors));
}

template <typename T>
void store(std::byte *to, T value) {
  std::memcpy(to, &value, sizeof value);
}

void packScalar(const LaunchProgram::Scalar &scalar, int64_t value, std::byte *parameters) {
  std::byte *to = parameters + scalar.offset;
  if (scalar.type == LaunchArgument::Type::I32)
    store(to, static_cast<uint32_t>(formulaInRange(value, -twoTo(31), twoTo(32), *scalar.formula)));
  else if (scalar.type == LaunchArgument::Type::F32)
    store(to, static_cast<float>(std::bit_cast<double>(value)));
  else
    store(to, value);
}

/// Returns false if the map covers nothing.
bool evaluateMap(const LaunchProgram::Map &map, const Evaluation &values, TensorMapFields &fields) {
  const TensorMapRecipe &recipe = *map.recipe;
  fields.elementBytes = recipe.elementBytes;
  fields.rank = static_cast<int>(map.extents.size());
  std::ranges::copy(recipe.box, fields.box.begin());
  if (std::ranges::any_of(map.extents, [&](Slot extent) { return values[extent] == 0; }))
    return false;
  fields.address = values[map.address];
  for (size_t i = 0; i < map.extents.size(); ++i)
    fields.extents[i] = formulaInRange(values[map.extents[i]], 1, twoTo(32) + 1, recipe.extents[i]);
  for (size_t i = 0; i < map.strides.size(); ++i)
    fields.strides[i] = formulaInRange(values[map.strides[i]], 0, twoTo(40), recipe.strides[i]);
  return true;
}

/// An empty tensor cannot be encoded, so cover one row of zeros; the rest is filled with zeros.
void coverZeros(TensorMapFields &fields, uint64_t zeroBlock) {
  constexpr uint64_t rowBytes = 128;
  fields.address = zeroBlock;
  std::fill_n(fields.extents.begin(), fields.rank, 1);
  fields.extents[0] = rowBytes / fields.elementBytes;
  std::fill_n(fields.strides.begin(), fields.rank - 1, rowBytes);
}

bool coverTheSame(const TensorMapFields &a, const TensorMapFields &b) {
  return a.rank == b.rank && a.address == b.address && a.extents == b.extents &&
         a.strides == b.strides;
}

} // namespace

struct Executable::Frame {
  struct Packed {
    uint32_t blocks = 0;
    /// Whether the steady scalars in `parameters` are those of the frame's values.
    bool hasSteadyScalars = false;
    /// The kernel's parameters, held as tensor maps for their alignment.
    std::vector<TensorMap> parameters;
    /// What each map in `parameters` was encoded from.
    std::vector<TensorMapFields> encoded;
  };

  explicit Frame(const LaunchProgram &program) : sizes(program.sizes), values(program.values) {
    for (const LaunchProgram::Entry &entry : program.entries) {
      Packed &packed = launches.emplace_back();
      packed.parameters.resize((entry.parameterBytes / sizeof(TensorMap)) + 1);
      packed.encoded.resize(entry.maps.size());
    }
  }

  Evaluation sizes;
  Evaluation values;
  std::vector<Packed> launches;
};

Executable::Executable(const Interface &interface, const Variant &variant, Device &device,
                       std::function<uint64_t()> zeroBlock)
    : plan_(variant.plan), program_(interface, plan_), device_(device),
      smCount_(device.info().smCount), zeroBlock_(std::move(zeroBlock)),
      module_(device.load(variant)) {}

Executable::~Executable() = default;

void Executable::pack(Frame &frame, size_t index) {
  const LaunchProgram::Entry &entry = program_.entries[index];
  Frame::Packed &packed = frame.launches[index];
  packed.blocks = inRange(frame.values[entry.blocks], 0, twoTo(31), "the number of blocks");
  if (packed.blocks == 0)
    return;
  auto *parameters = reinterpret_cast<std::byte *>(packed.parameters.data());
  if (!packed.hasSteadyScalars) {
    for (const LaunchProgram::Scalar &scalar : entry.steadyScalars)
      packScalar(scalar, frame.values[scalar.value], parameters);
    packed.hasSteadyScalars = true;
  }
  for (const LaunchProgram::Scalar &scalar : entry.varyingScalars)
    packScalar(scalar, frame.values[scalar.value], parameters);
  for (size_t i = 0; i < entry.maps.size(); ++i) {
    TensorMapFields fields;
    if (!evaluateMap(entry.maps[i], frame.values, fields))
      coverZeros(fields, zeroBlock_());
    if (coverTheSame(fields, packed.encoded[i]))
      continue;
    packed.encoded[i].rank = 0; // In case the encoder fails half-way.
    device_.encodeTensorMap(fields, packed.parameters[entry.maps[i].offset / sizeof(TensorMap)]);
    packed.encoded[i] = fields;
  }
}

Executable::Run::Run(Executable &executable, FormulaInputs &inputs)
    : executable_(executable), inputs_(inputs), frame_(executable.frames_, executable.program_) {
  const LaunchProgram &program = executable.program_;
  inputs.set(Global::Sms, executable.smCount_);
  frame_->sizes.run(inputs);
  sizes_.workspace = inRange(frame_->sizes[program.workspaceBytes], 0, twoTo(48), "the workspace");
  sizes_.counters = inRange(frame_->sizes[program.counterBytes], 0, twoTo(48), "the counters");
  sizes_.spare = inRange(frame_->sizes[program.spareBytes], 0, twoTo(48), "the workspace");
}

Executable::Run::~Run() = default;

void Executable::Run::launch(uint64_t workspace, uint64_t counters, void *stream,
                             std::span<const MemoryRange> memory) {
  inputs_.set(Global::Workspace, static_cast<int64_t>(workspace));
  inputs_.set(Global::Counters, static_cast<int64_t>(counters));
  if (frame_->values.run(inputs_))
    for (Frame::Packed &packed : frame_->launches)
      packed.hasSteadyScalars = false;
  const size_t count = frame_->launches.size();
  for (size_t index = 0; index < count; ++index)
    executable_.pack(*frame_, index);
  for (size_t index = 0; index < count; ++index) {
    const Frame::Packed &packed = frame_->launches[index];
    const auto parameters = std::as_bytes(std::span(packed.parameters))
                                .first(executable_.program_.entries[index].parameterBytes);
    if (packed.blocks > 0)
      executable_.module_->launch(index, {packed.blocks, parameters, memory, stream});
  }
}

} // namespace treadle::runtime
