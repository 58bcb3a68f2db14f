#include "compiler/lowering/LaunchPlan.h"
#include "compiler/lowering/Lowering.h"
#include "compiler/lowering/Passes.h"
#include "dialect/attn/Attn.h"
#include "runtime/Fail.h"

#include "mlir/Dialect/LLVMIR/LLVMAttrs.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Pass/Pass.h"

using namespace mlir;

namespace treadle {
namespace {

using lowering::Lowering;
using lowering::Registers;
using lowering::ThreadTile;

Attribute withoutUnrolling(MLIRContext *context) {
  const auto unroll =
      LLVM::LoopUnrollAttr::get(context, BoolAttr::get(context, true), {}, {}, {}, {}, {}, {});
  return LLVM::LoopAnnotationAttr::get(context, {}, {}, {}, unroll, {}, {}, {}, {}, {}, {}, {}, {},
                                       {}, {}, {});
}

/// Rebuilds a kernel op by op. A tile becomes many scalars, also where control flow carries it.
class KernelLowering {
public:
  KernelLowering(MLIRContext *context, const Target &target) : l_(context, target) {}

  void run(tile::KernelOp kernel) {
    const auto parameters = parametersOf(kernel);
    const auto types = llvm::map_to_vector(
        parameters, [](const auto &group) { return group.front()->getResult(0).getType(); });
    for (auto [group, value] : llvm::zip_equal(parameters, l_.beginKernel(kernel, types)))
      for (Operation *op : group)
        l_.bind(op->getResult(0), value);
    for (auto function : kernel->getBlock()->getOps<attn::FunctionOp>())
      if (const std::optional<StringRef> locals = function.getLocals())
        l_.ptx(locals->str(), {});
    if (kernel.getStartsEarly())
      l_.ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;", {});
    lowerBlock(*kernel.getBody());
    l_.endKernel();
  }

private:
  SmallVector<Value> flatten(ValueRange sources) {
    SmallVector<Value> values;
    for (const Value source : sources)
      for (const tile::Val &value : l_.registers(source))
        values.push_back(value.value());
    return values;
  }

  SmallVector<Type> flatten(TypeRange sources) {
    SmallVector<Type> types;
    for (const Type type : sources) {
      if (const auto regs = dyn_cast<tile::RegsType>(type))
        types.append(ThreadTile::size(regs), ThreadTile::registerType(regs));
      else if (type.isIntOrFloat())
        types.push_back(type);
      else
        fail(ErrorKind::Internal, "control flow can carry only scalars and register tiles");
    }
    return types;
  }

  void bindAll(ValueRange sources, ValueRange flat) {
    for (const Value source : sources) {
      const size_t count = flatten(TypeRange(source.getType())).size();
      Registers values;
      for (const Value value : flat.take_front(count))
        values.push_back(l_.wrap(value));
      l_.bind(source, std::move(values));
      flat = flat.drop_front(count);
    }
  }

  /// scf.if, scf.while and their terminators: the same op with flattened values.
  void lowerControlFlow(Operation &op) {
    OperationState state(l_.loc(), op.getName(), flatten(op.getOperands()),
                         flatten(TypeRange(op.getResultTypes())));
    for (unsigned i = 0; i < op.getNumRegions(); ++i)
      state.addRegion();
    if (op.hasAttr(tile::rolledAttribute))
      state.addAttribute("loop_annotation", withoutUnrolling(op.getContext()));
    Operation *lowered = l_.ir().create(state);
    const OpBuilder::InsertionGuard guard(l_.ir());
    for (auto [from, to] : llvm::zip_equal(op.getRegions(), lowered->getRegions())) {
      for (Block &block : from) {
        const SmallVector<Type> types = flatten(TypeRange(block.getArgumentTypes()));
        const SmallVector<Location> locations(types.size(), l_.loc());
        bindAll(block.getArguments(),
                l_.ir().createBlock(&to, {}, types, locations)->getArguments());
        lowerBlock(block);
      }
    }
    bindAll(op.getResults(), lowered->getResults());
  }

  void lowerOp(Operation &op) {
    l_.setOrigin(op.getLoc());
    if (isa<tile::ParamOp>(op) || lowerRegisterOp(l_, op) || lowerWarpProduct(l_, op) ||
        lowerWarpgroupProduct(l_, op) || lowerSharedOp(l_, op) || lowerGlobalOp(l_, op) ||
        lowerSyncOp(l_, op))
      return;
    if (isa<scf::IfOp, scf::WhileOp, scf::YieldOp, scf::ConditionOp>(op)) {
      lowerControlFlow(op);
    } else if (isa<tile::TensorMapOp>(op)) {
      l_.ptx("prefetch.tensormap [$0];", l_.scalar(op.getResult(0)));
    } else if (isa<tile::ThreadIdOp, tile::BlockIdOp>(op)) {
      l_.bind(op.getResult(0), isa<tile::ThreadIdOp>(op) ? l_.threadId() : l_.blockId());
    } else if (op.getNumResults() == 1 && op.getNumRegions() == 0) {
      const auto operands =
          llvm::map_to_vector(op.getOperands(), [&](Value value) { return l_.scalar(value); });
      l_.bind(op.getResult(0), lowerScalarOp(l_, op, operands));
    } else {
      fail(ErrorKind::Internal, "cannot lower {}", op.getName().getStringRef().str());
    }
  }

  void lowerBlock(Block &block) {
    for (Operation &op : block)
      lowerOp(op);
  }

  Lowering l_;
};

class TileToNvvm : public PassWrapper<TileToNvvm, OperationPass<ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(TileToNvvm)

  explicit TileToNvvm(const Target &target) { target_ = std::string(target.name); }
  TileToNvvm(const TileToNvvm &other) : PassWrapper(other) {}

  StringRef getArgument() const override { return "tile-to-nvvm"; }
  StringRef getDescription() const override { return "Lower tiles to one thread's instructions"; }
  void getDependentDialects(DialectRegistry &registry) const override {
    lowering::addLlvmDialects(registry);
  }

  void runOnOperation() override {
    for (auto kernel : llvm::make_early_inc_range(getOperation().getOps<tile::KernelOp>())) {
      const Status status = guarded(
          [&] { KernelLowering(&getContext(), Target::named(target_.getValue())).run(kernel); });
      if (!status) {
        kernel.emitError(status.error().message());
        signalPassFailure();
        return;
      }
      kernel.erase();
    }
    for (auto function : llvm::make_early_inc_range(getOperation().getOps<attn::FunctionOp>()))
      function.erase();
  }

private:
  Option<std::string> target_{*this, "target", llvm::cl::desc("The GPU, such as sm_90a")};
};

} // namespace

std::unique_ptr<Pass> createTileToNvvmPass(const Target &target) {
  return std::make_unique<TileToNvvm>(target);
}

} // namespace treadle
