// What the runtime needs to check a call and launch it with no compiler present. All plain data.
#pragma once

#include "treadle/tensor.h"

#include <map>
#include <string>
#include <vector>

namespace treadle {

/// A 64-bit integer expression over a call's arguments, as text.
///
///   t.shape[0]  t.stride[0]  t.address  t.itemsize   of tensor argument t; strides are in bytes
///   n                                                an integer or boolean scalar argument
///   given(x)                                         1 unless optional argument x was left out
///   $sms  $workspace  $counters                      the SM count; addresses of scratch memory
///   + - * / %  < <= > >= == !=  && || !  c ? a : b   as in C, but x / 0 and x % 0 are 0
///   min(a, b)  max(a, b)  cdiv(a, b)
///
/// Every property of an argument that was left out is 0. So is the stride of an axis of size 0 or
/// 1, and the address of an empty tensor: frameworks put arbitrary numbers there.
using Formula = std::string;

struct Parameter {
  std::string name;
  bool isTensor = false;
  /// The accepted dtypes. A scalar has one: Bool, I32, F32 or F64.
  std::vector<DType> dtypes;
  /// What each axis of a tensor must equal, or "" for any size.
  std::vector<Formula> shape;
  bool optional = false;
  bool written = false;
  /// A written tensor that front ends allocate from `shape` when the caller does not supply it.
  bool result = false;
  /// The value of a scalar that is left out.
  Argument fallback;
  /// The inputs that a written tensor may be the very same view of. It may overlap nothing else.
  std::vector<std::string> mayEqual;
};

/// A condition on the arguments that dtypes and shapes do not cover.
struct Check {
  Formula holds;
  /// Each `{formula}` in it is replaced by its value.
  std::string message;
};

/// A rule for each element of an integer tensor, which only the checking mode enforces. It is
/// skipped if the tensor was left out. Its formulas may also use:
///
///   $value  $i  $j  $k     the element, and its index on the first three axes
///   t[a]  t[a, b]  ...     an element of integer tensor t; 0 outside it, or if t was left out
struct ValueCheck {
  std::string tensor;
  Formula holds;
  /// Follows "page_table[2, 5] is 77, but ". Each `{formula}` in it is replaced by its value.
  std::string message;
};

/// A fact about a call that the generated code depends on, such as its shape class.
struct Trait {
  std::string name;
  Formula value;
  /// The values to compile ahead of time when the user names none. The first is the usual one.
  std::vector<int64_t> usual;
  /// Names of the values 0, 1, ... if the trait is an enumeration.
  std::vector<std::string> labels;
};

/// A kernel has one variant for each combination of trait values that it was called with.
using TraitValues = std::map<std::string, int64_t>;

/// How a kernel is called. The same for every variant and target.
struct Interface {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Check> checks;
  std::vector<Trait> traits;
  std::vector<ValueCheck> valueChecks;
};

/// A tiled TMA descriptor with the 128-byte swizzle and zero fill. Axes are innermost first. If an
/// extent is 0 the map covers nothing, and every copy through it gives zeros.
struct TensorMapRecipe {
  int elementBytes = 2;
  Formula address;
  std::vector<Formula> extents;
  std::vector<Formula> strides; ///< In bytes, for every axis but the first.
  std::vector<int> box;
};

/// One kernel parameter. Each lies at the next multiple of its size.
struct LaunchArgument {
  enum class Type : uint8_t { I32, I64, F32, F64, TensorMap };
  Type type = Type::I64;
  /// A formula for I32 and I64; the name of a float scalar argument for F32 and F64.
  Formula value;
  TensorMapRecipe tensorMap;
};

struct Launch {
  std::string entry;
  /// The number of blocks, along x. The launch is skipped when it is 0.
  Formula blocks;
  int threads = 0;
  int sharedBytes = 0;
  int clusterSize = 1;
  std::vector<LaunchArgument> arguments;
  /// Programmatic dependent launch, for sm_90 and later: it may start before earlier work on the
  /// stream has ended, so it must run `griddepcontrol.wait` before it touches global memory.
  bool startsEarly = false;
};

/// The launches of one variant, in order, on one stream.
struct Plan {
  std::vector<Launch> launches;
  /// The size of `$workspace`, whose content is arbitrary before and after a call.
  Formula workspaceBytes = "0";
  /// The size of `$counters`, which must be zero before a call. The kernels leave it zero.
  Formula counterBytes = "0";
  /// A caller's workspace may be short by this much. The runtime then uses memory of its own.
  Formula spareBytes = "0";
};

/// What the compiler makes of one spec, target and set of trait values.
struct Variant {
  std::string target; ///< "sm_90a", "sm_80", ...
  TraitValues traits;
  std::string schedule; ///< For people: the runtime does not read it.
  Plan plan;
  std::string ptx;
  /// Empty until it is assembled.
  std::string cubin;
  /// What assembled it, with its version.
  std::string assembler;
  /// What the cubin runs on: the target, or the newer GPU that it was assembled for.
  std::string architecture;
  std::string assemblerLog;
};

} // namespace treadle
