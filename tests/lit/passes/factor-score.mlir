// RUN: treadle-opt --attn-factor-score %s | FileCheck %s

// CHECK-LABEL: attn.attention "plain"
// CHECK-NEXT: %[[DOT:.*]] = attn.dot
// CHECK-NEXT: attn.yield %[[DOT]]
// CHECK-NEXT: scale {
// CHECK-NEXT: %[[C:.*]] = arith.constant 1.250000e-01
// CHECK-NEXT: attn.yield %[[C]]
attn.attention "plain" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  %dim = arith.constant 64.0 : f32
  %root = math.sqrt %dim : f32
  %x = arith.divf %dot, %root : f32
  attn.yield %x : f32
}

// CHECK-LABEL: attn.attention "scaled_twice"
// CHECK-NEXT: %[[DOT:.*]] = attn.dot
// CHECK-NEXT: attn.yield %[[DOT]]
// CHECK-NEXT: scale {
// CHECK-NEXT: %[[T:.*]] = attn.arg "t"
// CHECK-NEXT: %[[S:.*]] = attn.arg "s"
// CHECK-NEXT: arith.mulf %[[T]], %[[S]]
attn.attention "scaled_twice" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  %s = attn.arg "s" : f32
  %x = arith.mulf %dot, %s : f32
  attn.yield %x : f32
} scale {
  %t = attn.arg "t" : f32
  attn.yield %t : f32
}

// CHECK-LABEL: attn.attention "soft_cap"
// CHECK-DAG: %[[DOT:.*]] = attn.dot
// CHECK-DAG: %[[CAP:.*]] = attn.arg "cap"
// CHECK: %[[U:.*]] = arith.divf %cst{{.*}}, %[[CAP]]
// CHECK-NEXT: %[[X:.*]] = arith.mulf %[[DOT]], %[[U]]
// CHECK-NEXT: %[[T:.*]] = math.tanh %[[X]]
// CHECK-NEXT: attn.yield %[[T]]
// CHECK-NEXT: scale {
// CHECK-NEXT: %[[CAP:.*]] = attn.arg "cap"
// CHECK-NEXT: attn.yield %[[CAP]]
attn.attention "soft_cap" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  %dim = arith.constant 64.0 : f32
  %root = math.sqrt %dim : f32
  %x = arith.divf %dot, %root : f32
  %cap = attn.arg "cap" : f32
  %y = arith.divf %x, %cap : f32
  %t = math.tanh %y : f32
  %score = arith.mulf %cap, %t : f32
  attn.yield %score : f32
}

// A subtraction and an fma per score. The mask gives the sign.
// CHECK-LABEL: attn.attention "causal_alibi"
// CHECK: score {
// CHECK: %[[DOT:.*]] = attn.dot
// CHECK-NOT: math.abs
// CHECK: %[[ROW:.*]] = arith.sitofp
// CHECK-NEXT: %[[KEY:.*]] = arith.sitofp
// CHECK-NEXT: %[[D:.*]] = arith.subf %[[ROW]], %[[KEY]]
// CHECK-NOT: math.abs
// CHECK: %[[SCORE:.*]] = math.fma %[[D]], %{{.*}}, %[[DOT]]
// CHECK-NEXT: attn.yield %[[SCORE]]
// CHECK-NEXT: scale {
// CHECK-NEXT: arith.constant 1.250000e-01
attn.attention "causal_alibi" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 keep {
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %keep = arith.cmpi sle, %k, %q : i32
  attn.yield %keep : i1
} score {
  %dot = attn.dot
  %dim = arith.constant 64.0 : f32
  %root = math.sqrt %dim : f32
  %x = arith.divf %dot, %root : f32
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %head = attn.coord q_head
  %slope = attn.read "slopes"[%head] : f32 -> f32
  %d = arith.subi %q, %k : i32
  %far = math.absi %d : i32
  %real = arith.sitofp %far : i32 to f32
  %penalty = arith.mulf %slope, %real : f32
  %score = arith.subf %x, %penalty : f32
  attn.yield %score : f32
}

// A run-time scale is kept away from zero before the slope is divided by it.
// CHECK-LABEL: attn.attention "two_sided_alibi"
// CHECK: %[[DOT:.*]] = attn.dot
// CHECK: %[[D:.*]] = arith.subf
// CHECK-NEXT: %[[FAR:.*]] = math.absf %[[D]]
// CHECK: %[[S:.*]] = arith.select
// CHECK: %[[SLOPE:.*]] = arith.divf %{{.*}}, %[[S]]
// CHECK: math.fma %[[FAR]], %{{.*}}, %[[DOT]]
// CHECK: scale {
// CHECK: %[[S:.*]] = arith.select
// CHECK-NEXT: attn.yield %[[S]]
attn.attention "two_sided_alibi" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  %s = attn.arg "s" : f32
  %x = arith.mulf %dot, %s : f32
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %head = attn.coord q_head
  %slope = attn.read "slopes"[%head] : f32 -> f32
  %d = arith.subi %q, %k : i32
  %far = math.absi %d : i32
  %real = arith.sitofp %far : i32 to f32
  %penalty = arith.mulf %slope, %real : f32
  %score = arith.subf %x, %penalty : f32
  attn.yield %score : f32
}

// One fma already, and a bias of -3e38 must not overflow.
// CHECK-LABEL: attn.attention "bias"
// CHECK: %[[DOT:.*]] = attn.dot
// CHECK: %[[BIAS:.*]] = attn.read
// CHECK: math.fma %[[DOT]], %{{.*}}, %[[BIAS]]
// CHECK-NOT: scale {
attn.attention "bias" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  %dim = arith.constant 64.0 : f32
  %root = math.sqrt %dim : f32
  %x = arith.divf %dot, %root : f32
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %bias = attn.read "bias"[%q, %k] : f32 -> f32
  %score = arith.addf %x, %bias : f32
  attn.yield %score : f32
}

// Terms of the key meet each other before they meet the row.
// CHECK-LABEL: attn.attention "grouped"
// CHECK: %[[A:.*]] = attn.read "a"
// CHECK: %[[R:.*]] = attn.read "r"
// CHECK: %[[B:.*]] = attn.read "b"
// CHECK-NEXT: %[[KEYS:.*]] = arith.addf %[[A]], %[[B]]
// CHECK-NEXT: arith.addf %[[R]], %[[KEYS]]
attn.attention "grouped" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %a = attn.read "a"[%k] : f32 -> f32
  %r = attn.read "r"[%q] : f32 -> f32
  %b = attn.read "b"[%k] : f32 -> f32
  %0 = arith.addf %dot, %a : f32
  %1 = arith.addf %0, %r : f32
  %score = arith.addf %1, %b : f32
  attn.yield %score : f32
}

// CHECK-LABEL: attn.attention "clamp"
// CHECK: %[[DOT:.*]] = attn.dot
// CHECK-NEXT: %[[LIMIT:.*]] = arith.constant 1.600000e+01
// CHECK-NEXT: arith.minnumf %[[DOT]], %[[LIMIT]]
// CHECK: scale {
attn.attention "clamp" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  %dim = arith.constant 64.0 : f32
  %root = math.sqrt %dim : f32
  %x = arith.divf %dot, %root : f32
  %limit = arith.constant 2.0 : f32
  %score = arith.minnumf %x, %limit : f32
  attn.yield %score : f32
}

// A factor that may be negative stays inside.
// CHECK-LABEL: attn.attention "clamp_of_either_sign"
// CHECK: arith.mulf
// CHECK: arith.minnumf
// CHECK-NOT: scale {
attn.attention "clamp_of_either_sign" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  %s = attn.arg "s" : f32
  %x = arith.mulf %dot, %s : f32
  %limit = arith.constant 2.0 : f32
  %score = arith.minnumf %x, %limit : f32
  attn.yield %score : f32
}

// A quotient that is rounded keeps its division.
// CHECK-LABEL: attn.attention "bucket"
// CHECK: %[[X:.*]] = arith.divf
// CHECK-NEXT: math.floor %[[X]]
attn.attention "bucket" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %d = arith.subi %q, %k : i32
  %real = arith.sitofp %d : i32 to f32
  %three = arith.constant 3.0 : f32
  %third = arith.divf %real, %three : f32
  %bucket = math.floor %third : f32
  %score = arith.subf %dot, %bucket : f32
  attn.yield %score : f32
}
