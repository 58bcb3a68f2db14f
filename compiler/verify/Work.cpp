#include "compiler/verify/Elements.h"
#include "compiler/verify/Mask.h"
#include "compiler/verify/Usage.h"
#include "dialect/attn/Queries.h"

namespace treadle::compiler {
namespace {

/// Beyond this many pairs of a query and a key, evenly spaced rows stand for the others.
constexpr double maxPairsCounted = 1 << 22;

double bytesOf(const Tensor &tensor) {
  return static_cast<double>(elementCount(tensor) * sizeOf(tensor.dtype));
}

/// The bytes of one token of a tensor of heads.
double tokenBytes(const Tensor &tensor) {
  return static_cast<double>(tensor.shape[tensor.rank - 2] * tensor.shape[tensor.rank - 1] *
                             sizeOf(tensor.dtype));
}

Work attentionWork(const Spec &spec, attn::AttentionOp kernel, const Inputs &inputs) {
  Mask mask(spec, inputs);
  double queryBytes = tokenBytes(inputs.tensor("q")) + tokenBytes(inputs.tensor("out"));
  double keyBytes = tokenBytes(inputs.tensor("k")) +
                    (kernel.getValuesInKeys() ? 0 : tokenBytes(inputs.tensor("v")));
  if (kernel.getKeyRest())
    keyBytes += tokenBytes(inputs.tensor("k_rest"));
  for (const auto &axes : {kernel.getKeySteps(), kernel.getValueSteps()})
    if (axes)
      keyBytes += 4.0 * axes->front() * (axes->size() == 2 ? axes->back() : 1);
  auto flopsPerPair = static_cast<double>(2 * (kernel.getQ().getDim() + kernel.getV().getDim()));
  double pairsPerRequest = maxPairsCounted / static_cast<double>(inputs.requests().size());

  Work work;
  for (auto [index, request] : llvm::enumerate(inputs.requests())) {
    mask.choose(static_cast<int64_t>(index), request);
    int64_t rows = request.qLength * mask.queryHeads();
    int64_t affordable = static_cast<int64_t>(pairsPerRequest) / (request.kvLength + 1);
    int64_t samples = std::min(rows, std::max<int64_t>(affordable, 1));
    std::vector<bool> isSeen(request.kvLength);
    double kept = 0;
    for (int64_t sample = 0; sample < samples; ++sample) {
      int64_t row = request.qLength * (2 * sample + 1) / (2 * samples);
      for (const int64_t key : mask.visitedBy(sample % mask.queryHeads(), row))
        if (mask.keeps(sample % mask.queryHeads(), row, key)) {
          isSeen[key] = true;
          ++kept;
        }
    }
    if (samples > 0)
      work.flops += flopsPerPair * kept * static_cast<double>(rows) / static_cast<double>(samples);
    work.bytes += queryBytes * static_cast<double>(request.qLength) +
                  keyBytes * static_cast<double>(llvm::count(isSeen, true));
  }
  return work;
}

Work transformWork(const Spec &spec, attn::TransformOp kernel, const Inputs &inputs) {
  double tokens = 0;
  for (const RequestSpan &request : inputs.requests())
    tokens += static_cast<double>(request.qLength);
  Work work;
  if (isBackward(spec)) {
    for (const auto [parameter, argument] :
         llvm::zip(spec.interface().parameters, inputs.arguments()))
      if (parameter.name.starts_with("d_") && parameter.isTensor)
        work.bytes += bytesOf(std::get<Tensor>(argument));
    return work;
  }
  llvm::DenseSet<mlir::StringAttr> loaded;
  for (auto load : kernel.getOps<attn::LoadOp>())
    if (loaded.insert(load.getTensorAttr()).second)
      work.bytes += bytesOf(inputs.tensor(load.getTensor()));
  for (auto store : kernel.getOps<attn::StoreOp>()) {
    const Tensor &target = inputs.tensor(store.getTensor());
    work.bytes += store.getSlot().empty() ? bytesOf(target) : tokens * tokenBytes(target);
  }
  return work;
}

} // namespace

Work countWork(const Spec &spec, const Inputs &inputs) {
  auto attention = mlir::dyn_cast<attn::AttentionOp>(kernelOf(spec));
  if (!attention)
    return transformWork(spec, mlir::cast<attn::TransformOp>(kernelOf(spec)), inputs);
  const Work forward = attentionWork(spec, attention, inputs);
  return isBackward(spec) ? Work{2.5 * forward.flops, 2 * forward.bytes} : forward;
}

double affordableShare(const Spec &spec, const Inputs &inputs) {
  constexpr double multiplyAdds = 1e9;
  auto kernel = mlir::cast<attn::AttentionOp>(kernelOf(spec));
  double work = 0;
  for (const RequestSpan &request : inputs.requests())
    work += static_cast<double>(request.qLength) * static_cast<double>(request.kvLength);
  work *= static_cast<double>(kernel.getQ().getCount() *
                              (2 * (kernel.getQ().getDim() + kernel.getV().getDim()) + 64));
  return multiplyAdds / (isBackward(spec) ? 3 * work : work);
}

} // namespace treadle::compiler
