// Facts about attn IR that its verifiers, producers and consumers share.
#pragma once

#include "dialect/attn/Attn.h"
#include "treadle/tensor.h"

namespace treadle::attn {

inline constexpr int64_t maxHeads = 65536;
inline constexpr int64_t maxTransformDim = 1024;
/// A longer list of keys ends here.
inline constexpr int64_t maxListLength = int64_t{1} << 24;

/// The dtype of a stored element. `index` gives I64, the wider of its two, and `i4` nothing.
std::optional<DType> dtypeOf(mlir::Type stored);
mlir::Type storedType(mlir::MLIRContext *context, DType dtype);
/// The type of what `attn.read` gives from a table of `stored`.
mlir::Type readType(mlir::Type stored);
/// Whether attention's Q, K and V may hold `stored`. Outputs and a transform's rows may be f32 too.
bool isHeadElement(mlir::Type stored);
/// K, V and a transform's targets may also hold `i4`, which is passed as U8 with two in each.
inline bool isNibble(mlir::Type stored) { return stored.isSignlessInteger(4); }

/// Those of an attention or a transform, outputs last.
llvm::SmallVector<ParameterAttr> parametersOf(mlir::Operation *kernel);
/// Null if there is none of that name.
ParameterAttr findParameter(mlir::Operation *kernel, llvm::StringRef name);

/// The first dense or ragged parameter, whose leading axes the others share.
ParameterAttr leaderOf(TransformOp transform);

/// A broken rule, and the parameter to blame.
struct Violation {
  std::string parameter;
  std::string message;
  std::string remedy;
};

/// The rules on the types of Q, K and V, alone and together.
std::optional<Violation> checkHeads(HeadsAttr q, HeadsAttr k, HeadsAttr v, bool valuesInKeys);
/// The rules on `k_steps`, `v_steps` and `k_rest`.
std::optional<Violation> checkCache(AttentionOp attention);
/// The rules on the `keys` region.
std::optional<Violation> checkKeyList(AttentionOp attention);
/// The rules on each of a transform's parameters, and between them.
std::optional<Violation> checkTransformParameters(TransformOp transform);

/// Puts a copy of the called function's twin in the place of the call.
void inlineTwin(CallOp call);

bool isCoordinate(mlir::Value value, Coordinate which);

/// The ops that `roots` are computed from, theirs included, in the order of their block.
llvm::SmallVector<mlir::Operation *> sliceOf(mlir::ValueRange roots);

/// A set of the things that a value may vary with, beyond the request.
enum Variation : uint8_t {
  ByToken = 1,
  ByHead = 2,
  ByChannel = 4,
  ByPair = 8,
  ByKey = 16,
  /// In attention these two divide `ByToken` and `ByHead` anew: among the queries of a KV head, and
  /// among KV heads as such.
  ByQuery = 32,
  ByKvHead = 64,
};

/// What `op`'s result varies with, given the union of what its operands do. In a transform the
/// request counts as part of the token.
unsigned variationOf(mlir::Operation *op, unsigned ofOperands, ParameterAttr loaded = {});
/// Of a transform's body, or of one of attention's regions.
llvm::DenseMap<mlir::Value, unsigned> variationsIn(mlir::Region &region);
/// For one value.
bool variesBy(mlir::Value value, Variation variation);

/// How a spec spells `op` if the region of `attn.attention` of this name cannot hold it, else "".
std::string misplacedIn(llvm::StringRef region, mlir::Operation *op);

/// The heads and dim over which a store is evaluated. With no row behind it, `dim` is 0.
struct RowShape {
  int64_t heads = 0;
  int64_t dim = 0;
  bool operator==(const RowShape &) const = default;
};
/// Of an assignment: a transform's `attn.store` or `attn.accumulate`.
RowShape shapeOf(mlir::Operation *assignment);
/// The tensors that its operands are computed from.
llvm::SmallVector<ParameterAttr> inputsOf(mlir::Operation *assignment);

/// The rules that tie a store to its target, its inputs and the other stores.
std::optional<Violation> checkStore(StoreOp store);
/// Those of them that an `attn.accumulate` keeps too.
std::optional<Violation> checkRowOps(mlir::Operation *assignment, const std::string &name);

} // namespace treadle::attn
