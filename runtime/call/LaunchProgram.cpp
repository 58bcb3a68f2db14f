#include "runtime/call/LaunchProgram.h"

#include "runtime/device/Device.h"

#include <algorithm>
#include <bit>

namespace treadle::runtime {
namespace {

using Type = LaunchArgument::Type;

Slot addScalar(Program &program, const LaunchArgument &argument) {
  if (argument.type == Type::I32 || argument.type == Type::I64)
    return program.add(argument.value);
  const size_t position = parameterNamed(program.interface(), argument.value);
  const Parameter &parameter = program.interface().parameters[position];
  if (parameter.isTensor ||
      (parameter.dtypes.at(0) != DType::F32 && parameter.dtypes.at(0) != DType::F64))
    invalidPlan("'" + argument.value + "' is not a float scalar");
  return program.input(FormulaInputs::indexOf(position, ArgumentInputs::Value), true);
}

LaunchProgram::Map addMap(Program &program, const TensorMapRecipe &recipe, uint32_t offset) {
  const size_t rank = recipe.extents.size();
  const auto isBoxSide = [](int side) { return side >= 1 && side <= 256; };
  if (rank < 1 || rank > TensorMapFields::maxRank || recipe.strides.size() != rank - 1 ||
      recipe.box.size() != rank || !std::ranges::all_of(recipe.box, isBoxSide) ||
      recipe.elementBytes > 8 || !std::has_single_bit(static_cast<unsigned>(recipe.elementBytes)) ||
      recipe.elementBytes < 1)
    invalidPlan("the tensor map at '" + recipe.address + "' is ill-formed");
  LaunchProgram::Map map{&recipe, offset, program.add(recipe.address)};
  for (const Formula &extent : recipe.extents)
    map.extents.push_back(program.add(extent));
  for (const Formula &stride : recipe.strides)
    map.strides.push_back(program.add(stride));
  return map;
}

} // namespace

LaunchProgram::LaunchProgram(const Interface &interface, const Plan &plan)
    : sizes(interface, Program::Scope::Device), workspaceBytes(sizes.add(plan.workspaceBytes)),
      spareBytes(sizes.add(plan.spareBytes)), counterBytes(sizes.add(plan.counterBytes)),
      values(interface, Program::Scope::Launch) {
  for (const Launch &launch : plan.launches) {
    if (launch.threads < 1 || launch.threads > 1024 || launch.sharedBytes < 0 ||
        launch.clusterSize < 1 || launch.clusterSize > 8)
      invalidPlan("the block or cluster of '" + launch.entry + "' is ill-formed");
    const std::vector<uint32_t> offsets = parameterOffsets(launch);
    Entry &entry = entries.emplace_back(Entry{values.add(launch.blocks), offsets.back()});
    for (size_t i = 0; i < launch.arguments.size(); ++i) {
      const LaunchArgument &argument = launch.arguments[i];
      if (argument.type == Type::TensorMap) {
        entry.maps.push_back(addMap(values, argument.tensorMap, offsets[i]));
        continue;
      }
      const Slot value = addScalar(values, argument);
      (values.varies(value) ? entry.varyingScalars : entry.steadyScalars)
          .push_back({argument.type, offsets[i], value, &argument.value});
    }
  }
}

} // namespace treadle::runtime
