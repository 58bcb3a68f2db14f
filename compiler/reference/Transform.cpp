#include "compiler/reference/Kernels.h"

#include "dialect/attn/Gradients.h"
#include "runtime/support/Checkpoint.h"

namespace treadle::compiler::reference {
namespace {

using attn::Coordinate;

/// Evaluates each store for each token and head, and calls `visit` with the row's indices in its
/// target.
void forEachRow(attn::TransformOp op, const NamedArguments &arguments,
                llvm::function_ref<void(attn::StoreOp, ScalarProgram &, Indices)> visit) {
  const attn::ParameterAttr leader = attn::leaderOf(op);
  const Tensor &tensor = *findTensor(arguments, leader.getName().getValue());
  const bool dense = leader.getKind() == attn::ParameterKind::Dense;
  const int64_t batch = dense ? tensor.shape[0] : 1, tokens = tensor.shape[dense ? 1 : 0];
  for (auto store : op.getOps<attn::StoreOp>()) {
    const attn::RowShape shape = attn::shapeOf(store);
    ScalarProgram program(store->getOperands(), arguments);
    program.sweep(Coordinate::Channel, shape.dim);
    for (int64_t request = 0; request < batch && tokens > 0; ++request)
      for (int64_t token = 0; token < tokens; ++token)
        for (int64_t head = 0; head < shape.heads; ++head) {
          checkpoint();
          program.set(Coordinate::Request, request);
          program.set(Coordinate::QRow, token);
          program.set(Coordinate::QHead, head);
          program.run();
          if (!store.getSlot().empty())
            visit(store, program, {program.integer(1), program.integer(2), head});
          else
            visit(store, program, dense ? Indices{request, token, head} : Indices{token, head});
        }
  }
}

} // namespace

void runTransform(attn::TransformOp op, const NamedArguments &arguments) {
  forEachRow(op, arguments, [&](attn::StoreOp store, const ScalarProgram &program, Indices at) {
    const Tensor &target = *findTensor(arguments, store.getTensor());
    if (!contains(target, at))
      return;
    if (std::ssize(at) == target.rank) {
      const bool isReal = store.getValue().getType().isF32();
      storeElement(target.dtype, addressOf(target, at),
                   isReal ? program.real() : static_cast<double>(program.integer()));
      return;
    }
    // Only i4 is passed as U8.
    for (at.push_back(0); at.back() < target.shape[target.rank - 1]; ++at.back())
      if (target.dtype == DType::U8)
        *addressOf(target, at) =
            packNibbles(program.real(0, 2 * at.back()), program.real(0, 2 * at.back() + 1));
      else
        storeElement(target.dtype, addressOf(target, at), program.real(0, at.back()));
  });
}

void runTransformBackward(attn::TransformOp op, const NamedArguments &arguments,
                          const GradientSums &sums, double gain) {
  std::vector<double> gradients;
  forEachRow(op, arguments, [&](attn::StoreOp store, ScalarProgram &program, const Indices &at) {
    if (!store.getValue().getType().isF32())
      return;
    const Tensor &incoming = *findTensor(arguments, attn::gradientName(store.getTensor()));
    if (std::ssize(at) == incoming.rank) {
      gradients = {loadElement(incoming.dtype, addressOf(incoming, at))};
    } else {
      gradients.resize(incoming.shape[incoming.rank - 1]);
      loadRow(incoming, at, gradients);
    }
    for (double &gradient : gradients)
      gradient = sums.through(gradient * gain, 1);
    program.pullBack(gradients, sums);
  });
}

} // namespace treadle::compiler::reference
