// RUN: treadle-opt --attn-to-tile %s | treadle-opt | FileCheck %s --check-prefix=HOPPER
// RUN: treadle-opt --attn-to-tile="target=sm_80" %s | FileCheck %s --check-prefix=PORTABLE
// RUN: treadle-opt --attn-to-tile="traits=aligned=0" %s | FileCheck %s --check-prefix=UNALIGNED
// RUN: treadle-opt --attn-to-tile="traits=shape_class=2" %s | FileCheck %s --check-prefix=DECODE
// RUN: treadle-opt --attn-to-tile="schedule=keys=48" %s | FileCheck %s --check-prefix=CHANGED
// RUN: not treadle-opt --attn-to-tile="schedule=stages=8" %s 2>&1 | FileCheck %s --check-prefix=LARGE
// RUN: not treadle-opt --attn-to-tile="schedule=tiles=8" %s 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not treadle-opt --attn-to-tile="traits=shape_class=2 schedule=decode.teams=3" %s 2>&1 \
// RUN:   | FileCheck %s --check-prefix=TEAMS

attn.attention "plain" q <dense bf16[8, 128]> k <dense bf16[2, 128]> v <dense bf16[2, 128]> -> bf16
score {
  %dot = attn.dot
  attn.yield %dot : f32
}

// In the steady loop both products start before either is waited for, and the exponentials lie
// between the two waits.
// HOPPER:      tile.kernel "plain_prefill"
// HOPPER:      tile.copy_box
// HOPPER:      tile.mma_wait
// HOPPER:      %[[DOTS:[0-9]+]] = tile.mma_async {{.*}} {transposeB}
// HOPPER-NOT:  tile.mma_wait
// HOPPER:      %[[SUMS:[0-9]+]] = tile.mma_async
// HOPPER:      tile.mma_wait %[[DOTS]]
// HOPPER:      math.exp2
// HOPPER:      tile.mma_wait %[[SUMS]]

// PORTABLE:     tile.kernel "plain_prefill"
// PORTABLE-NOT: tile.tensor_map
// PORTABLE:     tile.copy_rows
// PORTABLE:     tile.mma %

// UNALIGNED-NOT: tile.copy_rows
// UNALIGNED:     tile.param "k.stride[3]"

// DECODE:      tile.kernel "plain_decode"
// DECODE-SAME: workspaceBytes
// DECODE:      tile.count {{.*}} {ordered}

// CHANGED: tile.alloc {{.*}} !tile.shared<bf16[48, 128] of 48>
// LARGE:   bytes of shared memory, and sm_90a has 232448
// UNKNOWN: a schedule has no key 'tiles'
// TEAMS:   teams must be 1 or 2
