// RUN: treadle-opt --split-input-file --tile-to-nvvm %s | FileCheck %s
// RUN: treadle-opt --split-input-file --tile-to-nvvm --scalars-to-llvm %s \
// RUN:   | FileCheck %s --check-prefix=LLVM --implicit-check-not=arith. --implicit-check-not=scf.

// LLVM-COUNT-3: llvm.func

// An op of a map runs once for each value that it depends on: a thread has 2 rows of 4 elements.
// CHECK-LABEL:   llvm.func @broadcast
// CHECK-COUNT-2: lg2.approx
// CHECK-NOT:     lg2.approx
!column = !tile.regs<f32[16, 1] threads 32 lanes 4 run 1>
!scores = !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
tile.kernel "broadcast" attributes {threads = 32 : i32, blocksPerSm = 1 : i32, sharedBytes = 0 : i32, blocks = "1"} {
  %x = tile.param "x" : f32
  %column = tile.splat %x : (f32) -> !column
  %scores = tile.splat %x : (f32) -> !scores
  %sum = tile.map %column, %scores : (!column, !scores) -> !scores {
  ^bb0(%row: f32, %score: f32):
    %log = math.log2 %row : f32
    %result = arith.addf %log, %score : f32
    tile.yield %result : f32
  }
}

// -----

// A wait lets the products that started after its own go on.
// CHECK-LABEL: llvm.func @products
// CHECK:       wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16
// CHECK:       wgmma.mma_async
// CHECK:       wgmma.wait_group.sync.aligned 1;
// CHECK:       wgmma.wait_group.sync.aligned 0;
!a = !tile.shared<f16[64, 16] of 64>
!b = !tile.shared<f16[16, 16] of 16>
!sum = !tile.regs<f32[16, 16] threads 32 lanes 4 run 2>
tile.kernel "products" attributes {threads = 128 : i32, blocksPerSm = 1 : i32, sharedBytes = 10240 : i32, blocks = "1"} {
  %a = tile.alloc {offset = 0 : i32, slots = 1 : i32} : () -> !a
  %b = tile.alloc {offset = 8192 : i32, slots = 1 : i32} : () -> !b
  %first = tile.mma_async %a, %b : (!a, !b) -> !tile.pending<!sum>
  %second = tile.mma_async %a, %b {transposeB} : (!a, !b) -> !tile.pending<!sum>
  %0 = tile.mma_wait %first : (!tile.pending<!sum>) -> !sum
  %1 = tile.mma_wait %second : (!tile.pending<!sum>) -> !sum
}

// -----

// Step 4 of a ring of 3 is in the second round, so it waits for the first: parity 0.
// CHECK-LABEL: llvm.func @ring
// CHECK-COUNT-3: mbarrier.init
// CHECK:       mbarrier.try_wait.parity{{.*}}, %c0_i32{{[0-9_]*}} :
// CHECK:       mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], 512;
tile.kernel "ring" attributes {threads = 32 : i32, blocksPerSm = 1 : i32, sharedBytes = 48 : i32, blocks = "1"} {
  %ring = tile.ring {offset = 0 : i32, readers = 1 : i32} : () -> !tile.ring<3, 0>
  %step = arith.constant 4 : i32
  tile.acquire %ring, %step : (!tile.ring<3, 0>, i32) -> ()
  tile.commit %ring, %step {bytes = 512 : i32} : (!tile.ring<3, 0>, i32) -> ()
}
