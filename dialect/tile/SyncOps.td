#ifndef TREADLE_TILE_SYNC_OPS
#define TREADLE_TILE_SYNC_OPS

include "dialect/tile/TileBase.td"

def Tile_RingOp : Tile_CheckedOp<"ring"> {
  let summary = "Sets up a ring at a byte offset in shared memory";
  let description = [{
    One warp fills the slots and `readers` teams empty them. Each side counts steps from 0, and
    step n uses slot `n % slots`. The block must pass a `tile.barrier` before it uses the ring, or
    a `tile.cluster_barrier` if the ring spans the cluster.
  }];
  let arguments = (ins I32Attr:$offset, I32Attr:$readers);
  let results = (outs Tile_Ring:$result);
}

def Tile_AcquireOp : Tile_Op<"acquire"> {
  let summary = "Waits until every reader has released the step's slot";
  let arguments = (ins Tile_Ring:$ring, I32:$step);
}

def Tile_CommitOp : Tile_CheckedOp<"commit"> {
  let summary = "Hands the slot and a message to the readers, once `bytes` have been copied";
  let arguments = (ins Tile_Ring:$ring, I32:$step, Variadic<I32>:$message, I32Attr:$bytes);
}

def Tile_WaitOp : Tile_CheckedOp<"wait"> {
  let summary = "Waits until the step's slot is full, and gives its message";
  let arguments = (ins Tile_Ring:$ring, I32:$step);
  let results = (outs Variadic<I32>:$message);
}

def Tile_ReleaseOp : Tile_Op<"release"> {
  let summary = "A team of `threads` threads is done with the step's slot";
  let description = [{
    One thread signals for the team. A warpgroup must have passed a `tile.mma_wait` since its
    last use of the slot: that is what tells it that its other warps are done.
  }];
  let arguments = (ins Tile_Ring:$ring, I32:$step, I32Attr:$threads);
}

def Tile_FenceOp : Tile_Op<"fence"> {
  let summary = "Makes this thread's `tile.store`s visible to `tile.mma_async` and `tile.copy_box`";
  let assemblyFormat = "attr-dict";
}

def Tile_BarrierOp : Tile_CheckedOp<"barrier"> {
  let summary = "Waits at a named barrier for `threads` threads, or only arrives there";
  let description = [{ A barrier for 32 threads is this warp's own, and ignores `id`. }];
  let arguments = (ins I32:$id, I32Attr:$threads, UnitAttr:$arriveOnly);
}

def Tile_ClusterBarrierOp : Tile_Op<"cluster_barrier"> {
  let summary = "Waits for every thread of the cluster";
  let assemblyFormat = "attr-dict";
}

#endif
