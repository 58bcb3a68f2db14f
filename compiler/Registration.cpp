#include "compiler/Registration.h"

#include "compiler/passes/Passes.h"
#include "dialect/attn/Attn.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/Passes.h"

namespace treadle {

void registerDialects(mlir::DialectRegistry &registry) {
  registry.insert<attn::AttnDialect, mlir::scf::SCFDialect>();
}

void registerPasses() {
  mlir::registerCanonicalizerPass();
  mlir::registerCSEPass();
  mlir::registerPass(createDeriveBoundsPass);
  mlir::registerPass(createFactorScorePass);
}

} // namespace treadle
