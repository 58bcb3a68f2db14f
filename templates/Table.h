#pragma once

#include "templates/KernelBuilder.h"

namespace treadle {

/// A tensor argument that is read an element at a time. Reads outside it give 0, and so do all
/// reads of an optional one that was left out.
class Table {
public:
  /// `stored` is `index` for a tensor that may be i32 or i64.
  Table(KernelBuilder &b, llvm::StringRef name, mlir::Type stored)
      : b_(b), name_(name), stored_(stored) {}
  static Table ofIndices(KernelBuilder &b, llvm::StringRef name) {
    return {b, name, b.ir().getIndexType()};
  }

  Val given() const;
  Val extent(int axis) const;
  Val read(llvm::ArrayRef<Val> indices, mlir::Type result) const;
  Val read(llvm::ArrayRef<Val> indices) const { return read(indices, b_.i32Type()); }
  /// Bounds on the integers in a box of indices. Each thread scans a box of its own.
  std::pair<Val, Val> range(llvm::ArrayRef<Val> first, llvm::ArrayRef<Val> last) const;

private:
  KernelBuilder &b_;
  std::string name_;
  mlir::Type stored_;
};

} // namespace treadle
