// RUN: treadle-opt --split-input-file --verify-diagnostics %s

// expected-error @below {{elements must be integers or floats}}
%0 = builtin.unrealized_conversion_cast to !tile.regs<index[16, 8] threads 32 lanes 4 run 2>

// -----

// expected-error @below {{a layout needs whole warps}}
%0 = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 8] threads 32 lanes 3 run 2>

// -----

// expected-error @below {{the layout's pattern of 8 x 8 does not divide 16 x 12}}
%0 = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 12] threads 32 lanes 4 run 2>

// -----

// expected-error @below {{elements must be integers or floats}}
%0 = builtin.unrealized_conversion_cast to !tile.shared<index[8, 8] of 8>

// -----

// expected-error @below {{panels of a multiple of 8 rows}}
%0 = builtin.unrealized_conversion_cast to !tile.shared<f16[12, 64] of 12>

// -----

// expected-error @below {{needs whole warps, and at most 1024 threads}}
tile.kernel "k" attributes {threads = 48 : i32, blocksPerSm = 1 : i32, sharedBytes = 0 : i32, blocks = "1"} {
  %0 = tile.thread_id
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  // expected-error @below {{needs 2 to 5 extents and box sizes, and one stride fewer}}
  %0 = tile.tensor_map {elementBytes = 2 : i32, address = "q.address", extents = ["64", "8"], strides = [], box = array<i32: 64, 8>}
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  // expected-error @below {{needs a box one panel wide}}
  %0 = tile.tensor_map {elementBytes = 2 : i32, address = "q.address", extents = ["64", "8"], strides = ["128"], box = array<i32: 32, 8>}
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  // expected-error @below {{needs a multiple of 8 from 24 to 256}}
  tile.set_registers 100
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to i32
  // expected-error @below {{needs a scalar of the tile's element type}}
  %0 = tile.splat %x : (i32) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to i32
  // expected-error @below {{gives one row or one column of i32}}
  %0 = tile.iota %x : (i32) -> !tile.regs<i32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{needs inputs that broadcast to its result}}
  %0 = tile.map %x : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<f32[16, 32] threads 32 lanes 4 run 2> {
  ^bb0(%e: f32):
    tile.yield %e : f32
  }
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<f16[16, 16] threads 32 lanes 4 run 2>
  %y = builtin.unrealized_conversion_cast to f32
  // expected-error @below {{cannot take a packed tile}}
  %0 = tile.map %x : (!tile.regs<f16[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2> {
  ^bb0(%e: f16):
    tile.yield %y : f32
  }
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{needs a body from its inputs' elements to its result's}}
  %0 = tile.map %x : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<i32[16, 16] threads 32 lanes 4 run 2> {
  ^bb0(%e: f32):
    tile.yield %e : f32
  }
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{may hold only pure scalar ops}}
  %0 = tile.map %x : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2> {
  ^bb0(%e: f32):
    tile.copy_commit
    tile.yield %e : f32
  }
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{takes rows of f32 to one column, or to one for each lane}}
  %0 = tile.reduce max %x : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<i32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{takes rows of f32 to one column, or to one for each lane}}
  %0 = tile.reduce max %x : (!tile.regs<i32[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<i32[16, 1] threads 32 lanes 4 run 1>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{needs one warp's tile of i1}}
  %0 = tile.any %x : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> i1
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<f16[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{converts between f32 and a narrower type}}
  %0 = tile.convert %x : (!tile.regs<f16[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<bf16[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %a = builtin.unrealized_conversion_cast to !tile.regs<f16[16, 16] threads 32 lanes 4 run 2>
  %b = builtin.unrealized_conversion_cast to !tile.shared<bf16[16, 16] of 16>
  // expected-error @below {{multiplies f16 or bf16 into f32}}
  %0 = tile.mma %a, %b : (!tile.regs<f16[16, 16] threads 32 lanes 4 run 2>, !tile.shared<bf16[16, 16] of 16>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %a = builtin.unrealized_conversion_cast to !tile.regs<f16[16, 16] threads 32 lanes 4 run 2>
  %b = builtin.unrealized_conversion_cast to !tile.shared<f16[32, 16] of 32>
  // expected-error @below {{needs matching shapes in multiples of 16}}
  %0 = tile.mma %a, %b : (!tile.regs<f16[16, 16] threads 32 lanes 4 run 2>, !tile.shared<f16[32, 16] of 32>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %a = builtin.unrealized_conversion_cast to !tile.regs<f16[16, 16] threads 32 lanes 4 run 2>
  %b = builtin.unrealized_conversion_cast to !tile.shared<i8[16, 16] of 16>
  // expected-error @below {{needs its registers in the fragment layout}}
  %0 = tile.mma %a, %b : (!tile.regs<f16[16, 16] threads 32 lanes 4 run 2>, !tile.shared<i8[16, 16] of 16>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %a = builtin.unrealized_conversion_cast to !tile.regs<f16[16, 16] threads 32 lanes 4 run 2>
  %b = builtin.unrealized_conversion_cast to !tile.shared<f16[16, 16] of 16>
  // expected-error @below {{must be used once, by a tile.mma_wait in the same block}}
  %0 = tile.mma_async %a, %b : (!tile.regs<f16[16, 16] threads 32 lanes 4 run 2>, !tile.shared<f16[16, 16] of 16>) -> !tile.pending<!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.pending<!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>>
  // expected-error @below {{gives the tile of a tile.mma_async}}
  %0 = tile.mma_wait %x : (!tile.pending<!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  // expected-error @below {{needs an offset that is a multiple of 1024}}
  %0 = tile.alloc {offset = 128 : i32, slots = 1 : i32} : () -> !tile.shared<f16[16, 16] of 16>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  // expected-error @below {{must lie within its kernel's shared memory}}
  %0 = tile.alloc {offset = 0 : i32, slots = 3 : i32} : () -> !tile.shared<f16[16, 16] of 16>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.shared<f16[16, 16] of 16>
  %i = builtin.unrealized_conversion_cast to i32
  // expected-error @below {{must be a part of its source}}
  %0 = tile.view %x, %i, %i, %i : (!tile.shared<f16[16, 16] of 16>, i32, i32, i32) -> !tile.shared<f16[16, 128] of 16>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.shared<f16[16, 16] of 16>
  // expected-error @below {{needs tiles of the same element type and shape}}
  %0 = tile.load %x : (!tile.shared<f16[16, 16] of 16>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  %s = builtin.unrealized_conversion_cast to !tile.shared<f32[16, 16] of 16>
  // expected-error @below {{needs one i1 for each row}}
  tile.store %x, %s, %x : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>, !tile.shared<f32[16, 16] of 16>, !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %a = builtin.unrealized_conversion_cast to i64
  %v = builtin.unrealized_conversion_cast to i1
  // expected-error @below {{gives the stored type, or widens a narrow one to 32 bits}}
  %0 = tile.read %a, %v {stored = f16} : (i64, i1) -> i32
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %v = builtin.unrealized_conversion_cast to !tile.regs<i1[16, 1] threads 32 lanes 4 run 1>
  // expected-error @below {{needs one i64 address and one i1 for each row}}
  %0 = tile.gather %v, %v {width = 16 : i32} : (!tile.regs<i1[16, 1] threads 32 lanes 4 run 1>, !tile.regs<i1[16, 1] threads 32 lanes 4 run 1>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  %a = builtin.unrealized_conversion_cast to !tile.regs<i64[16, 1] threads 32 lanes 4 run 1>
  %v = builtin.unrealized_conversion_cast to !tile.regs<i1[16, 1] threads 32 lanes 4 run 1>
  // expected-error @below {{needs a width of whole pieces within the tile}}
  tile.scatter %x, %a, %v {width = 15 : i32} : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>, !tile.regs<i64[16, 1] threads 32 lanes 4 run 1>, !tile.regs<i1[16, 1] threads 32 lanes 4 run 1>) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.shared<f16[16, 16] of 16>
  %a = builtin.unrealized_conversion_cast to !tile.regs<i64[16, 1] threads 32 lanes 4 run 1>
  %v = builtin.unrealized_conversion_cast to !tile.regs<i1[16, 1] threads 32 lanes 4 run 1>
  // expected-error @below {{needs 8 lanes for each row of its target}}
  tile.copy_rows %a, %v, %x {width = 16 : i32} : (!tile.regs<i64[16, 1] threads 32 lanes 4 run 1>, !tile.regs<i1[16, 1] threads 32 lanes 4 run 1>, !tile.shared<f16[16, 16] of 16>) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.shared<f16[1, 32] of 8>
  %a = builtin.unrealized_conversion_cast to !tile.regs<i64[1, 32] threads 32 lanes 32 run 1>
  %v = builtin.unrealized_conversion_cast to !tile.regs<i1[1, 32] threads 32 lanes 32 run 1>
  // expected-error @below {{fills a row of 32-bit elements}}
  tile.copy_words %a, %v, %x : (!tile.regs<i64[1, 32] threads 32 lanes 32 run 1>, !tile.regs<i1[1, 32] threads 32 lanes 32 run 1>, !tile.shared<f16[1, 32] of 8>) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.shared<f16[16, 16] of 16>
  // expected-error @below {{needs its nibbles in i8}}
  %d = tile.mma %x, %x {nibbles} : (!tile.shared<f16[16, 16] of 16>, !tile.shared<f16[16, 16] of 16>) -> !tile.regs<f32[16, 32] threads 32 lanes 4 run 8>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.shared<f16[16, 16] of 16>
  %r = builtin.unrealized_conversion_cast to !tile.ring<2, 1>
  %i = builtin.unrealized_conversion_cast to i32
  %m = tile.tensor_map {elementBytes = 2 : i32, address = "q.address", extents = ["64", "8"], strides = ["128"], box = array<i32: 64, 8>}
  // expected-error @below {{a target as high as the box}}
  tile.copy_box %m, %x, %r, %i, %i : (!tile.tensor_map, !tile.shared<f16[16, 16] of 16>, !tile.ring<2, 1>, i32, i32) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  // expected-error @below {{needs a slot and a reader}}
  %0 = tile.ring {offset = 0 : i32, readers = 0 : i32} : () -> !tile.ring<2, 1>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %r = builtin.unrealized_conversion_cast to !tile.ring<2, 1>
  %i = builtin.unrealized_conversion_cast to i32
  // expected-error @below {{needs as many message words as its ring has}}
  tile.commit %r, %i {bytes = 0 : i32} : (!tile.ring<2, 1>, i32) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %r = builtin.unrealized_conversion_cast to !tile.ring<2, 1>
  %i = builtin.unrealized_conversion_cast to i32
  // expected-error @below {{gives as many message words as its ring has}}
  tile.wait %r, %i : (!tile.ring<2, 1>, i32) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %i = builtin.unrealized_conversion_cast to i32
  // expected-error @below {{needs whole warps}}
  tile.barrier %i {threads = 40 : i32} : (i32) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %t = builtin.unrealized_conversion_cast to !tile.regs<f32[8, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{needs two unpacked tiles with half the columns and half the run of the third}}
  %z = tile.zip %t, %t : (!tile.regs<f32[8, 16] threads 32 lanes 4 run 2>, !tile.regs<f32[8, 16] threads 32 lanes 4 run 2>) -> !tile.regs<f32[8, 32] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  // expected-error @below {{spans one block, or the kernel's whole cluster}}
  %0 = tile.ring {offset = 0 : i32, readers = 1 : i32} : () -> !tile.ring<2, 1 blocks 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %t = builtin.unrealized_conversion_cast to !tile.regs<f32[1, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{takes a row with a column for each lane to another row of that warp}}
  %s = tile.spread %t : (!tile.regs<f32[1, 16] threads 32 lanes 4 run 2>) -> !tile.regs<f32[1, 8] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %t = builtin.unrealized_conversion_cast to !tile.regs<f32[1, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{needs a tile with one element in each thread}}
  %e = tile.element %t : (!tile.regs<f32[1, 16] threads 32 lanes 4 run 2>) -> f32
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %t = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{needs pairs of f16 or bf16}}
  %f = tile.holds_finite %t : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> i1
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %t = builtin.unrealized_conversion_cast to !tile.regs<i32[16, 4] threads 32 lanes 4 run 1>
  // expected-error @below {{takes rows of i32 with a run of 1 to as many rows of their bits}}
  %b = tile.unpack_bits %t : (!tile.regs<i32[16, 4] threads 32 lanes 4 run 1>) -> !tile.regs<i1[16, 136] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %a = arith.constant 0 : i64
  // expected-error @below {{needs 16 rows of f32 in the fragment layout}}
  %t = tile.read_fragment %a : (i64) -> !tile.regs<f32[8, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %a = builtin.unrealized_conversion_cast to !tile.shared<f16[16, 16] of 16>
  %b = builtin.unrealized_conversion_cast to !tile.regs<f16[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{cannot transpose this `a`}}
  %c = tile.mma %b, %a {transposeA} : (!tile.regs<f16[16, 16] threads 32 lanes 4 run 2>, !tile.shared<f16[16, 16] of 16>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %t = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 32] threads 32 lanes 4 run 2>
  // expected-error @below {{gives a row of f32 with a lane's column for each diagonal}}
  %s = tile.sum_diagonals %t : (!tile.regs<f32[16, 32] threads 32 lanes 4 run 2>) -> !tile.regs<f32[1, 32] threads 32 lanes 32 run 1>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %t = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{takes a warp's rows of f32 to one row}}
  %s = tile.sum_rows %t : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %t = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{needs an i64 address and an i1 for each f32 or i64}}
  tile.add %t, %t, %t : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>, !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>, !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x = builtin.unrealized_conversion_cast to !tile.shared<f16[16, 16] of 16>
  %starts = builtin.unrealized_conversion_cast to !tile.regs<i32[16, 1] threads 32 lanes 4 run 1>
  // expected-error @below {{needs tiles of one 32-bit type}}
  %y = tile.load_windows %x, %starts : (!tile.shared<f16[16, 16] of 16>, !tile.regs<i32[16, 1] threads 32 lanes 4 run 1>) -> !tile.regs<f16[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x0 = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 32] threads 32 lanes 4 run 2>
  // expected-error @below {{takes whole steps of its input's layout}}
  %y = tile.columns %x0 {first = 4 : i32} : (!tile.regs<f32[16, 32] threads 32 lanes 4 run 2>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x0 = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  %x1 = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 4>
  // expected-error @below {{needs tiles of its result's rows and layout}}
  %y = tile.join %x0, %x1 : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>, !tile.regs<f32[16, 16] threads 32 lanes 4 run 4>) -> !tile.regs<f32[16, 32] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x0 = builtin.unrealized_conversion_cast to !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{needs as many columns as its result}}
  %y = tile.join %x0 : (!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<f32[16, 32] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x0 = builtin.unrealized_conversion_cast to !tile.regs<f16[16, 16] threads 32 lanes 4 run 2>
  // expected-error @below {{takes a fragment that is not packed}}
  %y = tile.regroup %x0 : (!tile.regs<f16[16, 16] threads 32 lanes 4 run 2>) -> !tile.regs<f16[16, 16] threads 32 lanes 4 run 4>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x0 = builtin.unrealized_conversion_cast to !tile.shared<i8[32, 16] of 32>
  %x1 = builtin.unrealized_conversion_cast to !tile.shared<i8[16, 32] of 16>
  %x2 = builtin.unrealized_conversion_cast to i32
  // expected-error @below {{transposes 8-bit tiles}}
  tile.transpose_bytes %x0, %x1, %x2 {parts = 2 : i32} : (!tile.shared<i8[32, 16] of 32>, !tile.shared<i8[16, 32] of 16>, i32) -> ()
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x0 = builtin.unrealized_conversion_cast to !tile.shared<i8[64, 32] of 64>
  %x1 = builtin.unrealized_conversion_cast to !tile.shared<i8[16, 32] of 16>
  // expected-error @below {{multiplies i8 into i32, or 8-bit floats into f32}}
  %y = tile.mma_async %x0, %x1 {transposeB} : (!tile.shared<i8[64, 32] of 64>, !tile.shared<i8[16, 32] of 16>) -> !tile.pending<!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>>
  %z = tile.mma_wait %y : (!tile.pending<!tile.regs<f32[16, 16] threads 32 lanes 4 run 2>>) -> !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
}

// -----

tile.kernel "k" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 4096 : i32, blocks = "1"} {
  %x0 = builtin.unrealized_conversion_cast to !tile.shared<i8[64, 32] of 64>
  %x1 = builtin.unrealized_conversion_cast to !tile.shared<i8[32, 32] of 32>
  // expected-error @below {{needs 8-bit operands whose columns are the shared axis}}
  %y = tile.mma_async %x0, %x1 : (!tile.shared<i8[64, 32] of 64>, !tile.shared<i8[32, 32] of 32>) -> !tile.pending<!tile.regs<i32[16, 32] threads 32 lanes 4 run 2>>
  %z = tile.mma_wait %y : (!tile.pending<!tile.regs<i32[16, 32] threads 32 lanes 4 run 2>>) -> !tile.regs<i32[16, 32] threads 32 lanes 4 run 2>
}
