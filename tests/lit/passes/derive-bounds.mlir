// RUN: treadle-opt --attn-derive-bounds %s | FileCheck %s

// CHECK-LABEL: attn.attention "unmasked"
// CHECK-NOT: bounds
attn.attention "unmasked" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 score {
  %dot = attn.dot
  attn.yield %dot : f32
}

// Two comparisons of corners, and no overflow handling.
// CHECK-LABEL: attn.attention "causal"
// CHECK: bounds {
// CHECK-NEXT: %[[QL:.*]], %[[QH:.*]] = attn.coord_range q_pos
// CHECK-NEXT: %[[KL:.*]], %[[KH:.*]] = attn.coord_range k_pos
// CHECK-NEXT: %[[SURE:.*]] = arith.cmpi sle, %[[KH]], %[[QL]]
// CHECK-NEXT: %[[MAY:.*]] = arith.cmpi sle, %[[KL]], %[[QH]]
// CHECK-NEXT: attn.yield %[[MAY]], %[[SURE]]
attn.attention "causal" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 keep {
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %keep = arith.cmpi sle, %k, %q : i32
  attn.yield %keep : i1
} score {
  %dot = attn.dot
  attn.yield %dot : f32
}

// A distance cannot wrap, and the argument stays one value.
// CHECK-LABEL: attn.attention "window"
// CHECK: bounds {
// CHECK-NOT: i64
// CHECK: %[[W:.*]] = attn.arg "window"
// CHECK-NOT: i64
// CHECK: arith.cmpi slt, %{{.*}}, %[[W]] : i32
// CHECK-NEXT: arith.cmpi slt, %{{.*}}, %[[W]] : i32
// CHECK-NEXT: attn.yield
attn.attention "window" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 keep {
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %w = attn.arg "window" : i32
  %d = arith.subi %q, %k : i32
  %keep = arith.cmpi slt, %d, %w : i32
  attn.yield %keep : i1
} score {
  %dot = attn.dot
  attn.yield %dot : f32
}

// A sum with an argument can wrap.
// CHECK-LABEL: attn.attention "wraps"
// CHECK: bounds {
// CHECK: arith.addi %{{.*}} : i64
// CHECK: arith.select
attn.attention "wraps" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 keep {
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %w = attn.arg "window" : i32
  %end = arith.addi %k, %w : i32
  %keep = arith.cmpi sgt, %end, %q : i32
  attn.yield %keep : i1
} score {
  %dot = attn.dot
  attn.yield %dot : f32
}

// `q_pos - q_row` is the same for every row.
// CHECK-LABEL: attn.attention "cancels"
// CHECK: bounds {
// CHECK-NOT: attn.coord_range q_
// CHECK: attn.coord_range k_pos
// CHECK-NOT: attn.coord_range q_
// CHECK: attn.yield
attn.attention "cancels" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 keep {
  %q = attn.coord q_pos
  %k = attn.coord k_pos
  %row = attn.coord q_row
  %history = arith.subi %q, %row : i32
  %keep = arith.cmpi slt, %k, %history : i32
  attn.yield %keep : i1
} score {
  %dot = attn.dot
  attn.yield %dot : f32
}

// Only a read whose index varies needs a range.
// CHECK-LABEL: attn.attention "tables"
// CHECK: bounds {
// CHECK: attn.read "document"
// CHECK: attn.read_range "ids"
attn.attention "tables" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 keep {
  %k = attn.coord k_pos
  %request = attn.coord request
  %mine = attn.read "document"[%request] : i32 -> i32
  %id = attn.read "ids"[%request, %k] : i32 -> i32
  %keep = arith.cmpi eq, %mine, %id : i32
  attn.yield %keep : i1
} score {
  %dot = attn.dot
  attn.yield %dot : f32
}

// What is not understood may hold anywhere, and surely holds nowhere.
// CHECK-LABEL: attn.attention "unknown"
// CHECK: bounds {
// CHECK-DAG: %[[YES:.*]] = arith.constant true
// CHECK-DAG: %[[NO:.*]] = arith.constant false
// CHECK-NOT: math.
// CHECK: attn.yield %[[YES]], %[[NO]]
attn.attention "unknown" q <dense bf16[8, 64]> k <dense bf16[2, 64]> v <dense bf16[2, 64]> -> bf16 keep {
  %k = attn.coord k_pos
  %x = arith.sitofp %k : i32 to f32
  %wave = math.sin %x : f32
  %half = arith.constant 0.5 : f32
  %keep = arith.cmpf olt, %wave, %half : f32
  attn.yield %keep : i1
} score {
  %dot = attn.dot
  attn.yield %dot : f32
}
