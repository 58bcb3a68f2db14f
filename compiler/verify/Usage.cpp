#include "compiler/verify/Usage.h"

#include "dialect/attn/Queries.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/BuiltinOps.h"

namespace treadle {
namespace {

using namespace mlir;

/// The parameter whose value `op` gives, or "".
std::string parameterOf(Operation *op) {
  if (auto read = dyn_cast<attn::ReadOp>(op))
    return read.getTable().str();
  if (auto load = dyn_cast<attn::LoadOp>(op))
    return load.getTensor().str();
  if (auto argument = dyn_cast<attn::ArgOp>(op))
    return argument.getName().str();
  return "";
}

void noteUsers(Value value, Usage &usage) {
  for (OpOperand &use : value.getUses()) {
    Operation *user = use.getOwner();
    usage.isFactor |= isa<arith::MulFOp, arith::DivFOp>(user);
    usage.isBits |= isa<arith::AndIOp, arith::ShRSIOp>(user);
    if (auto comparison = dyn_cast<arith::CmpIOp>(user)) {
      Operation *other = user->getOperand(1 - use.getOperandNumber()).getDefiningOp();
      bool isEquality = comparison.getPredicate() == arith::CmpIPredicate::eq ||
                        comparison.getPredicate() == arith::CmpIPredicate::ne;
      usage.isIdentity |= isEquality && isa<attn::ReadOp>(other);
      usage.isFlag |= isa<arith::ConstantOp>(other);
    }
  }
}

void noteSources(Value index, IndexSources &sources) {
  for (Operation *op : attn::sliceOf(index)) {
    if (auto coordinate = dyn_cast<attn::CoordOp>(op))
      sources.coordinates.push_back(coordinate.getWhich());
    sources.pair |= isa<attn::PairOp>(op);
    sources.search |= isa<attn::SearchOp>(op);
    sources.data |= isa<attn::ReadOp, attn::LoadOp>(op);
  }
}

} // namespace

Operation *kernelOf(const Spec &spec) { return &spec.module().getBody()->front(); }

std::map<std::string, Usage> findUsage(Operation *kernel) {
  std::map<std::string, Usage> usage;
  auto markSlice = [&](ValueRange roots, bool Usage::*flag) {
    for (Operation *op : attn::sliceOf(roots))
      usage[parameterOf(op)].*flag = true;
  };
  kernel->walk([&](Operation *op) {
    if (std::string name = parameterOf(op); !name.empty())
      noteUsers(op->getResult(0), usage[name]);
    if (auto search = dyn_cast<attn::SearchOp>(op))
      usage[search.getTable().str()].isSearched = true;
    if (auto read = dyn_cast<attn::ReadOp>(op)) {
      markSlice(read.getIndices(), &Usage::isIndex);
      for (auto [axis, index] : llvm::enumerate(read.getIndices()))
        noteSources(index, usage[parameterOf(op)].axes[axis]);
    }
    if (auto store = dyn_cast<attn::StoreOp>(op); store && !store.getSlot().empty()) {
      markSlice(store.getSlot().front(), &Usage::picksPage);
      markSlice(store.getSlot().back(), &Usage::picksRow);
    }
  });
  if (auto attention = dyn_cast<attn::AttentionOp>(kernel);
      attention && !attention.getKeep().empty())
    markSlice(attention.getKeep().front().getTerminator()->getOperands(), &Usage::isInMask);
  return usage;
}

} // namespace treadle
