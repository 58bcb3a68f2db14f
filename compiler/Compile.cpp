#include "compiler/Compile.h"

#include "compiler/Registration.h"
#include "compiler/cuda/ExternFunctions.h"
#include "compiler/lowering/EmitPtx.h"
#include "compiler/lowering/LaunchPlan.h"
#include "compiler/lowering/Passes.h"
#include "compiler/passes/Passes.h"
#include "compiler/schedule/Schedule.h"
#include "dialect/attn/Attn.h"
#include "dialect/tile/Tile.h"
#include "runtime/Fail.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

namespace treadle {
namespace {

using namespace compiler;

CompileRequest withUsualTraits(const Spec &spec, CompileRequest request) {
  for (const Trait &trait : spec.interface().traits)
    if (!trait.usual.empty())
      request.traits.try_emplace(trait.name, trait.usual.front());
  return request;
}

/// A spec's module on its way through the stages, in a context of its own. It starts after the
/// `attn` passes, because the schedule depends on what they leave.
class Pipeline {
public:
  Pipeline(const Spec &spec, const CompileRequest &request) : request_(request) {
    mlir::DialectRegistry registry;
    registerDialects(registry);
    registerLlvmTranslation(registry);
    context_.appendDialectRegistry(registry);
    context_.printOpOnDiagnostic(false);
    context_.getDiagEngine().registerHandler(
        [&](mlir::Diagnostic &diagnostic) { diagnostics_ += diagnostic.str() + "\n"; });
    module_ = mlir::parseSourceString<mlir::ModuleOp>(spec.text(), &context_);
    check(static_cast<bool>(module_));
    run(*module_, [](mlir::OpPassManager &passes) {
      passes.addPass(createDeriveBoundsPass());
      passes.addPass(createFactorScorePass());
    });
    differentiate(kernel());
  }

  mlir::ModuleOp module() { return *module_; }
  mlir::Operation *kernel() { return &module_->getBody()->front(); }

  void run(mlir::ModuleOp module, llvm::function_ref<void(mlir::OpPassManager &)> addPasses,
           bool verify = true) {
    mlir::PassManager passes(&context_);
    passes.enableVerifier(verify);
    addPasses(passes);
    check(mlir::succeeded(passes.run(module)));
  }

  mlir::ModuleOp lower(mlir::ModuleOp module, const Target &target) {
    // Verifying thousands of scalar ops after each pass is slow. LLVM's verifier sees the result.
    run(
        module,
        [&](mlir::OpPassManager &passes) {
          passes.addPass(createTileToNvvmPass(target));
          addScalarsToLlvmPasses(passes);
        },
        false);
    return module;
  }

  /// Each launch is lowered while LLVM works on the earlier ones, so the largest goes first.
  std::string emit(const Target &target) {
    auto launches = llvm::to_vector(module_->getOps<tile::KernelOp>());
    auto order = llvm::to_vector(llvm::seq(launches.size()));
    llvm::sort(order, [&](size_t a, size_t b) {
      return launches[a].getSharedBytes() > launches[b].getSharedBytes();
    });
    std::vector<std::future<std::string>> entries(launches.size());
    for (const size_t index : order) {
      mlir::OwningOpRef alone(mlir::ModuleOp::create(module_->getLoc()));
      if (index == 0) // It declares the globals of functions in CUDA C++ for all.
        (*alone)->setAttrs((*module_)->getAttrs());
      for (auto function : module_->getOps<attn::FunctionOp>())
        alone->push_back(function.clone());
      launches[index]->moveBefore(alone->getBody(), alone->end());
      entries[index] = emitPtx(lower(*alone, target), target);
    }
    return joinPtx(entries);
  }

  void verify() { check(mlir::succeeded(mlir::verify(*module_))); }

  /// Shows the stage to the observer, and says whether it is the last.
  bool reached(Stage stage) {
    if (request_.observe) {
      std::string text;
      llvm::raw_string_ostream stream(text);
      module_->print(stream);
      request_.observe(stage, text + "\n");
    }
    return request_.lastStage == stage;
  }

private:
  void check(bool succeeded) const {
    if (!succeeded)
      fail(ErrorKind::Internal, "{}", diagnostics_);
  }

  const CompileRequest &request_;
  std::string diagnostics_;
  mlir::MLIRContext context_{mlir::MLIRContext::Threading::DISABLED};
  mlir::OwningOpRef<mlir::ModuleOp> module_;
};

} // namespace

Variant compile(const Spec &spec, const CompileRequest &partialRequest) {
  const CompileRequest request = withUsualTraits(spec, partialRequest);
  Target target = Target::named(request.target);
  target.ptxVersion = std::max(target.ptxVersion, externPtxVersionOf(spec));
  Pipeline pipeline(spec, request);
  const Schedule schedule(pipeline.kernel(), request);
  Variant variant{.target = request.target, .traits = request.traits, .schedule = schedule.text()};
  if (pipeline.reached(Stage::Attn))
    return variant;

  schedule.replaceKernel();
  pipeline.verify();
  pipeline.run(
      pipeline.module(), [](mlir::OpPassManager &passes) { passes.addPass(mlir::createCSEPass()); },
      false);
  if (pipeline.reached(Stage::Tile))
    return variant;

  compileExternFunctions(pipeline.module(), spec, target, request.cudaDirectory);
  variant.plan = planOf(pipeline.module());
  if (request.observe) {
    const mlir::OwningOpRef whole(pipeline.module().clone());
    request.observe(Stage::Llvm, printLlvm(pipeline.lower(*whole, target), target));
  }
  variant.ptx = pipeline.emit(target);
  if (request.observe && request.lastStage == Stage::Ptx)
    request.observe(Stage::Ptx, variant.ptx);
  return variant;
}

ScheduleReport describeSchedule(const Spec &spec, const CompileRequest &request) {
  return Schedule(Pipeline(spec, request).kernel(), withUsualTraits(spec, request)).report();
}

std::vector<std::string> scheduleCandidates(const Spec &spec, const CompileRequest &request) {
  return Schedule(Pipeline(spec, request).kernel(), withUsualTraits(spec, request)).candidates();
}

} // namespace treadle
