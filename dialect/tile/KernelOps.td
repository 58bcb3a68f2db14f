#ifndef TREADLE_TILE_KERNEL_OPS
#define TREADLE_TILE_KERNEL_OPS

include "dialect/tile/TileBase.td"

def Tile_KernelOp : Tile_CheckedOp<"kernel", [IsolatedFromAbove, NoTerminator, SingleBlock]> {
  let summary = "One launch";
  let description = [{
    `blocks`, `workspaceBytes`, `spareBytes` and `counterBytes` are formulas of the launch plan.
    `blocksPerSm` limits the registers of a thread so that as many blocks fit. Each `clusterSize`
    neighbouring blocks run at the same time, and can share rings.

    With `startsEarly`, which needs Hopper, the launch takes part in programmatic dependent launch.
    Its blocks may start while the stream's last kernel runs. They first wait for its results, and
    then let the next kernel's blocks start likewise.
  }];
  let arguments = (ins StrAttr:$name, I32Attr:$threads, I32Attr:$blocksPerSm,
                       I32Attr:$sharedBytes, StrAttr:$blocks,
                       DefaultValuedStrAttr<StrAttr, "0">:$workspaceBytes,
                       DefaultValuedStrAttr<StrAttr, "0">:$spareBytes,
                       DefaultValuedStrAttr<StrAttr, "0">:$counterBytes,
                       DefaultValuedAttr<I32Attr, "1">:$clusterSize, UnitAttr:$startsEarly);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = "$name attr-dict-with-keyword $bodyRegion";
}

def Tile_ParamOp : Tile_Op<"param", [Pure]> {
  let summary = "A value that the host computes: a formula, or the name of a float argument";
  let arguments = (ins StrAttr:$formula);
  let results = (outs AnyTypeOf<[I32, I64, F32, F64]>:$result);
  let assemblyFormat = "$formula attr-dict `:` type($result)";
}

def Tile_TensorMapOp : Tile_CheckedOp<"tensor_map", [Pure]> {
  let summary = "A TMA descriptor that the host encodes, from formulas, innermost axis first";
  let arguments = (ins I32Attr:$elementBytes, StrAttr:$address, StrArrayAttr:$extents,
                       StrArrayAttr:$strides, DenseI32ArrayAttr:$box);
  let results = (outs Tile_TensorMap:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_ThreadIdOp : Tile_Op<"thread_id", [Pure]> {
  let summary = "The thread's index in its block";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_BlockIdOp : Tile_Op<"block_id", [Pure]> {
  let summary = "The block's index in the launch";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_ShuffleOp : Tile_Op<"shuffle", [AllTypesMatch<["value", "result"]>]> {
  let summary = "The value that another lane of the warp holds";
  let description = [{ With a uniform lane it also tells ptxas that the result is uniform. }];
  let arguments = (ins AnyTypeOf<[I32, I64, F32]>:$value, I32:$lane);
  let results = (outs AnyTypeOf<[I32, I64, F32]>:$result);
}

def Tile_SwapOp : Tile_Op<"swap", [AllTypesMatch<["value", "result"]>]> {
  let summary = "The value that lane `own xor mask` holds";
  let description = [{ Unlike a `shuffle`, it keeps no register for the lane. }];
  let arguments = (ins AnyTypeOf<[I32, I64, F32]>:$value, I32Attr:$mask);
  let results = (outs AnyTypeOf<[I32, I64, F32]>:$result);
}

def Tile_BallotOp : Tile_Op<"ballot"> {
  let summary = "One bit for each lane of the warp";
  let arguments = (ins I1:$value);
  let results = (outs I32:$result);
}

def Tile_SetRegistersOp : Tile_CheckedOp<"set_registers"> {
  let summary = "Changes the number of registers of each thread of this warpgroup";
  let arguments = (ins I32Attr:$count);
  let assemblyFormat = "$count attr-dict";
}

#endif
