#ifndef TREADLE_TILE_MEMORY_OPS
#define TREADLE_TILE_MEMORY_OPS

include "dialect/tile/TileBase.td"

def Tile_AllocOp : Tile_CheckedOp<"alloc", [Pure]> {
  let summary = "The first of `slots` equal tiles, at a byte offset in the block's shared memory";
  let description = [{ `shift` adds to the offset at run time. It is a multiple of 1,024. }];
  let arguments = (ins Optional<I32>:$shift, I32Attr:$offset, I32Attr:$slots);
  let results = (outs Tile_Shared:$result);
}

def Tile_ViewOp : Tile_CheckedOp<"view", [Pure]> {
  let summary = "Part of a shared tile, or of a later slot";
  let description = [{
    `column` is the start of a panel, or for a view of 16, 32 or 64 bytes a multiple of its width.
    For a matrix product, `row` is a multiple of 8.
  }];
  let arguments = (ins Tile_Shared:$source, I32:$slot, I32:$row, I32:$column);
  let results = (outs Tile_Shared:$result);
}

def Tile_LoadOp : Tile_CheckedOp<"load"> {
  let summary = "Reads a shared tile into registers";
  let arguments = (ins Tile_Shared:$source);
  let results = (outs Tile_Regs:$result);
}

def Tile_StoreOp : Tile_CheckedOp<"store"> {
  let summary = "Writes registers to a shared tile";
  let description = [{ `valid` has one column. Rows that are not valid are not written. }];
  let arguments = (ins Tile_Regs:$value, Tile_Shared:$target, Optional<Tile_Regs>:$valid);
}

def Tile_TransposeBytesOp : Tile_CheckedOp<"transpose_bytes"> {
  let summary = "A warp copies its part of a shared 8-bit tile to the transpose of it";
  let description = [{
    The target's columns are in the order that `tile.regroup` gives. The source's rows are dealt out
    32 at a time, to a number of `parts` that is 1, 2 or 4.
  }];
  let arguments = (ins Tile_Shared:$source, Tile_Shared:$target, I32:$part, I32Attr:$parts);
}

def Tile_LoadWindowsOp : Tile_CheckedOp<"load_windows"> {
  let summary = "Reads each row from a place of its own in shared memory";
  let description = [{
    `source` is taken as one line of 32-bit elements, with no swizzle. `starts` has one column, and
    element (r, c) of the result is element `starts[r] + c` of the line. Rows may overlap.
  }];
  let arguments = (ins Tile_Shared:$source, Tile_Regs:$starts);
  let results = (outs Tile_Regs:$result);
}

def Tile_StoreWindowsOp : Tile_CheckedOp<"store_windows"> {
  let summary = "The reverse of `tile.load_windows`, for rows that do not overlap";
  let arguments = (ins Tile_Regs:$value, Tile_Shared:$target, Tile_Regs:$starts);
}

def Tile_ReadOp : Tile_CheckedOp<"read", [Pure]> {
  let summary = "A scalar from global memory that this launch does not write, or 0 if not valid";
  let arguments = (ins I64:$address, I1:$valid, TypeAttr:$stored);
  let results = (outs Tile_Scalar:$result);
}

def Tile_PrefetchOp : Tile_Op<"prefetch"> {
  let summary = "Asks L2 to fetch an address, if `valid`";
  let arguments = (ins I64:$address, I1:$valid);
}

def Tile_GatherOp : Tile_CheckedOp<"gather"> {
  let summary = "Reads rows from global memory";
  let description = [{
    `addresses` and `valid` have one column. Rows that are not valid, and columns from `width` on,
    are not read and give 0.

    `step` is the distance between columns in bytes. Without it rows are contiguous and are moved
    in whole pieces of up to 16 bytes, to which the addresses and `width` must be aligned.
  }];
  let arguments = (ins Tile_Regs:$addresses, Tile_Regs:$valid, Optional<I64>:$step,
                       I32Attr:$width);
  let results = (outs Tile_Regs:$result);
}

def Tile_ScatterOp : Tile_CheckedOp<"scatter"> {
  let summary = "Writes rows to global memory";
  let description = [{
    The reverse of `tile.gather`. Contiguous rows of a fragment are aligned to 16 bytes.
  }];
  let arguments = (ins Tile_Regs:$value, Tile_Regs:$addresses, Tile_Regs:$valid,
                       Optional<I64>:$step, I32Attr:$width);
}

def Tile_AddOp : Tile_CheckedOp<"add"> {
  let summary = "Adds each valid element to its own address in global memory, atomically";
  let description = [{ The elements are f32 or i64. Other threads may add to the same addresses. }];
  let arguments = (ins Tile_Regs:$value, Tile_Regs:$addresses, Tile_Regs:$valid);
}

def Tile_AddFragmentOp : Tile_CheckedOp<"add_fragment"> {
  let summary = "Adds a warp's 16 rows of f32 to a run of global memory, atomically";
  let description = [{
    The elements lie in the order of the registers, and each 8 columns take 512 bytes. The address
    is aligned to 16 bytes.

    With `staging`, which needs Hopper, they pass through as many bytes of shared memory from that
    tile's start, and TMA adds them while the warp goes on. The tile is the warp's own until
    `tile.add_wait`.
  }];
  let arguments = (ins Tile_Regs:$value, I64:$address, Optional<Tile_Shared>:$staging);
}

def Tile_AddWaitOp : Tile_Op<"add_wait"> {
  let summary = "Waits until TMA has read all that this warp's `tile.add_fragment` has staged";
  let assemblyFormat = "attr-dict";
}

def Tile_ReadFragmentOp : Tile_CheckedOp<"read_fragment"> {
  let summary = "Reads what `tile.add_fragment` has summed";
  let arguments = (ins I64:$address);
  let results = (outs Tile_Regs:$result);
}

def Tile_CopyRowsOp : Tile_CheckedOp<"copy_rows"> {
  let summary = "Starts to copy rows from global to shared memory, by cp.async";
  let description = [{
    As `tile.gather` of contiguous rows with 8 lanes and 16-byte pieces, then `tile.store`. It
    fills whole panels, or with 4 lanes a target that is half of one. `readOnce` asks L2 to evict
    the data first.
  }];
  let arguments = (ins Tile_Regs:$addresses, Tile_Regs:$valid, Tile_Shared:$target,
                       Optional<I1>:$readOnce, I32Attr:$width);
}

def Tile_CopyWordsOp : Tile_CheckedOp<"copy_words"> {
  let summary = "Starts to copy each 32-bit element of a shared row from an address of its own";
  let description = [{
    `addresses` and `valid` are rows with a column for each lane, and may be wider than `target`. An
    element that is not valid is not read, and becomes 0.
  }];
  let arguments = (ins Tile_Regs:$addresses, Tile_Regs:$valid, Tile_Shared:$target);
}

def Tile_CopyCommitOp : Tile_Op<"copy_commit"> {
  let summary = "Closes a group of this thread's `tile.copy_rows` and `tile.copy_words`";
  let assemblyFormat = "attr-dict";
}

def Tile_CopyWaitOp : Tile_Op<"copy_wait"> {
  let summary = "Waits until at most `pending` of this thread's groups are still running";
  let arguments = (ins I32Attr:$pending);
  let assemblyFormat = "$pending attr-dict";
}

def Tile_CopyBoxOp : Tile_CheckedOp<"copy_box"> {
  let summary = "A warp starts to copy one TMA box for each panel of `target`";
  let description = [{
    `coordinates` are innermost first. That of the innermost axis is a multiple of 16 bytes, and is 0
    if it is left out. The bytes count toward the ring's `tile.commit` of the same step. `readOnce`
    asks L2 to evict the data first. If the ring spans the cluster, the box goes to every block of it.
  }];
  let arguments = (ins Tile_TensorMap:$map, Tile_Shared:$target, Tile_Ring:$ring, I32:$step,
                       Variadic<I32>:$coordinates, UnitAttr:$readOnce);
}

def Tile_CountOp : Tile_Op<"count"> {
  let summary = "A warp adds one to a counter in global memory, and gets its old value";
  let description = [{
    The counter returns to 0 on reaching `period`, ready for the next launch. With `ordered`, the
    warp sees all that was written by the warps that counted before it.
  }];
  let arguments = (ins I64:$address, I32:$period, UnitAttr:$ordered);
  let results = (outs I32:$result);
}

#endif
