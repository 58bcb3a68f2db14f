#include "compiler/lowering/EmitPtx.h"

#include "compiler/lowering/AssemblerFaults.h"
#include "runtime/Fail.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Pass.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/Scalar.h"

#include <mutex>

namespace treadle {
namespace {

std::unique_ptr<llvm::TargetMachine> machineFor(const Target &target) {
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
  const llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string error;
  const llvm::Target *backEnd = llvm::TargetRegistry::lookupTarget(triple, error);
  if (!backEnd)
    fail(ErrorKind::Internal, "LLVM has no NVPTX back end: {}", error);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Fast;
  return std::unique_ptr<llvm::TargetMachine>(backEnd->createTargetMachine(
      triple, target.ptxArchitecture, fmt::format("+ptx{}", target.ptxVersion), options,
      std::nullopt, std::nullopt, llvm::CodeGenOptLevel::Less));
}

/// The LLVM dialect cannot say that inline PTX is collective, or that a pure piece may be merged.
void annotateInlinePtx(llvm::Function &function) {
  for (llvm::Instruction &instruction : llvm::instructions(function)) {
    auto *call = llvm::dyn_cast<llvm::CallInst>(&instruction);
    if (!call || !call->isInlineAsm())
      continue;
    call->setDoesNotThrow();
    if (llvm::cast<llvm::InlineAsm>(call->getCalledOperand())->hasSideEffects()) {
      call->setConvergent();
    } else {
      call->setDoesNotAccessMemory();
      call->addFnAttr(llvm::Attribute::WillReturn);
    }
  }
}

/// Templates place work beside asynchronous products on purpose. Sinking it toward its uses undoes
/// that, and keeps its inputs in registers for longer. Straight-line strength reduction takes a
/// sixth of LLVM's time, and ptxas does not need it.
class SelectedPasses : public llvm::legacy::PassManager {
public:
  void add(llvm::Pass *pass) override {
    std::unique_ptr<llvm::Pass> owned(pass);
    const llvm::StringRef name = pass->getPassName();
    if (!name.ends_with_insensitive("code sinking") && name != "Straight line strength reduction")
      PassManager::add(owned.release());
  }
};

/// It shares nothing with MLIR's context.
struct Translation {
  Translation(mlir::ModuleOp module, const Target &target)
      : machine(machineFor(target)), ir(mlir::translateModuleToLLVMIR(module, context, "treadle")) {
    if (!ir)
      fail(ErrorKind::Internal, "the kernel could not be translated to LLVM IR");
    ir->setTargetTriple(machine->getTargetTriple());
    ir->setDataLayout(machine->createDataLayout());
    for (llvm::Function &function : *ir)
      annotateInlinePtx(function);
  }

  std::string emit() const {
    // No optimisation pipeline: ptxas does that work again, and knows the cost in registers.
    SelectedPasses passes;
    passes.add(llvm::createEarlyCSEPass());
    llvm::SmallString<0> ptx;
    llvm::raw_svector_ostream stream(ptx);
    if (machine->addPassesToEmitFile(passes, stream, nullptr, llvm::CodeGenFileType::AssemblyFile))
      fail(ErrorKind::Internal, "LLVM cannot emit PTX");
    passes.run(*ir);
    return avoidAssemblerFaults(ptx.str());
  }

  llvm::LLVMContext context;
  std::unique_ptr<llvm::TargetMachine> machine;
  std::unique_ptr<llvm::Module> ir;
};

} // namespace

void registerLlvmTranslation(mlir::DialectRegistry &registry) {
  mlir::registerBuiltinDialectTranslation(registry);
  mlir::registerLLVMDialectTranslation(registry);
  mlir::registerNVVMDialectTranslation(registry);
}

std::string printLlvm(mlir::ModuleOp module, const Target &target) {
  std::string text;
  llvm::raw_string_ostream(text) << *Translation(module, target).ir;
  return text;
}

std::future<std::string> emitPtx(mlir::ModuleOp module, const Target &target) {
  return std::async(&Translation::emit, std::make_unique<Translation>(module, target));
}

std::string joinPtx(std::span<std::future<std::string>> modules) {
  std::string joined;
  for (std::future<std::string> &module : modules) {
    const std::string text = module.get();
    joined += text.substr(joined.empty() ? 0 : text.find(".visible .entry"));
  }
  return joined;
}

} // namespace treadle
