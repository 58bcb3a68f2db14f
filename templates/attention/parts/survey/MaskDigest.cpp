#include "templates/attention/parts/survey/MaskDigest.h"

#include "dialect/attn/Queries.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/Support/xxhash.h"

namespace treadle::templates {
namespace {

uint64_t hashOfCode(mlir::Region &keep) {
  // Another release may share the workspace. Change this text with the meaning of states or words.
  std::string text = "survey 1";
  llvm::raw_string_ostream stream(text);
  // A copy is printed, so that the numbers of its values do not depend on the other clauses.
  const mlir::OwningOpRef<mlir::ModuleOp> copy = mlir::ModuleOp::create(keep.getLoc());
  mlir::IRMapping values;
  for (mlir::Operation &op : keep.getOps()) {
    copy.get().push_back(op.clone(values));
    if (auto call = mlir::dyn_cast<attn::CallOp>(op))
      stream << call.function().getInputs() << call.function().getSource();
  }
  copy.get().print(stream, mlir::OpPrintingFlags().printGenericOpForm().assumeVerified());
  return llvm::xxh3_64bits(text);
}

bool isRow(mlir::Operation *op) {
  auto coord = mlir::dyn_cast<attn::CoordOp>(op);
  return coord &&
         (coord.getWhich() == attn::Coordinate::QRow || coord.getWhich() == attn::Coordinate::QPos);
}

} // namespace

bool MaskDigest::canCover(const AttentionProblem &problem) {
  const auto variations = attn::variationsIn(problem.op.getKeep());
  return llvm::none_of(problem.op.getKeep().getOps<attn::ReadOp>(), [&](attn::ReadOp read) {
    return (variations.lookup(read) & attn::ByKey) != 0 &&
           llvm::any_of(attn::sliceOf(read.getIndices()), isRow);
  });
}

MaskDigest::MaskDigest(KernelBuilder &b, const AttentionProblem &problem)
    : b_(b), keep_(b, problem.op.getKeep()),
      hash_(b.i64(static_cast<int64_t>(hashOfCode(problem.op.getKeep())))) {
  const auto variations = attn::variationsIn(problem.op.getKeep());
  for (mlir::Operation &op : problem.op.getKeep().getOps()) {
    if (!mlir::isa<attn::CoordOp, attn::ArgOp, attn::ExtentOp, attn::ReadOp>(op))
      continue;
    if ((variations.lookup(op.getResult(0)) & attn::ByKey) == 0)
      inputsOfQuery_.push_back(op.getResult(0));
    else if (mlir::isa<attn::ReadOp>(op))
      readsByKey_.push_back(op.getResult(0));
  }
  add(b.lane());
}

void MaskDigest::add(Val value) {
  if (value.type().isFloat())
    value = bitcast(value, value.type().isF64() ? b_.i64Type() : b_.i32Type());
  // SplitMix64's output function.
  const auto stir = [&](Val x, int shift, uint64_t factor) {
    return (x ^ x >> shift) * b_.i64(static_cast<int64_t>(factor));
  };
  const Val stirred =
      stir(stir(hash_ + toI64(value), 30, 0xbf58476d1ce4e5b9), 27, 0x94d049bb133111eb);
  hash_ = stirred ^ stirred >> 31;
}

void MaskDigest::addInputsOfQuery(const Bindings &ofQuery) {
  for (const mlir::Value input : inputsOfQuery_)
    add(keep_.evaluate(input, ofQuery));
}

void MaskDigest::addInputsOfKey(const Bindings &ofKey) {
  for (const mlir::Value read : readsByKey_)
    add(keep_.evaluate(read, ofKey));
}

Val MaskDigest::finish() const {
  return b_.overLanes(hash_, [](Val a, Val b) { return a + b; });
}

} // namespace treadle::templates
