// A hash of all that a mask is evaluated from, and of what came of it. A survey that an earlier
// call left in the workspace is used again only if it has the right one, whatever has happened
// since.
#pragma once

#include "templates/attention/parts/Problem.h"
#include "templates/regions/Expression.h"

namespace treadle::templates {

/// Each lane of a warp adds values of its own.
class MaskDigest {
public:
  /// Not if the mask reads a table by both query and key: checking would cost what evaluating does.
  static bool canCover(const AttentionProblem &problem);

  /// Starts with the mask's code.
  MaskDigest(KernelBuilder &b, const AttentionProblem &problem);

  void add(Val value);
  /// The coordinates, arguments and entries of tables that do not depend on the key.
  void addInputsOfQuery(const Bindings &ofQuery);
  bool hasInputsOfKey() const { return !readsByKey_.empty(); }
  void addInputsOfKey(const Bindings &ofKey);
  /// An i64, of the whole warp.
  Val finish() const;
  Variables variables() { return hash_; }

private:
  KernelBuilder &b_;
  Expression keep_;
  std::vector<mlir::Value> inputsOfQuery_, readsByKey_;
  Val hash_;
};

} // namespace treadle::templates
