#ifndef TREADLE_TILE_REGISTER_OPS
#define TREADLE_TILE_REGISTER_OPS

include "dialect/tile/TileBase.td"

def Tile_SplatOp : Tile_CheckedOp<"splat", [Pure]> {
  let summary = "A tile filled with one scalar";
  let arguments = (ins Tile_Scalar:$value);
  let results = (outs Tile_Regs:$result);
}

def Tile_IotaOp : Tile_CheckedOp<"iota", [Pure]> {
  let summary = "`start`, `start + 1`, ... along the only axis of a row or a column";
  let arguments = (ins I32:$start);
  let results = (outs Tile_Regs:$result);
}

def Tile_MapOp : Tile_CheckedOp<"map", [RecursiveMemoryEffects, SingleBlock]> {
  let summary = "A scalar function of corresponding elements";
  let description = [{
    Inputs with one row or one column are broadcast. The body has an argument for each input, may
    use scalars from outside, and has no control flow. Each of its ops runs once for the tile, for
    each row, for each column or for each element, according to what it depends on.
  }];
  let arguments = (ins Variadic<Tile_Regs>:$inputs);
  let results = (outs Tile_Regs:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = "$inputs attr-dict `:` functional-type($inputs, $result) $bodyRegion";
}

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator, HasParent<"MapOp">]> {
  let summary = "The element that a map gives";
  let arguments = (ins Tile_Scalar:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Tile_Reduction : I32Enum<"Reduction", "how elements are combined", [
  I32EnumCase<"Sum", 0, "sum">, I32EnumCase<"Max", 1, "max">
]> {
  let cppNamespace = "::treadle::tile";
}
def Tile_ReductionAttr : EnumAttr<Tile_Dialect, Tile_Reduction, "reduction">;

def Tile_ReduceOp : Tile_CheckedOp<"reduce"> {
  let summary = "Combines the columns of each row of an f32 tile";
  let description = [{
    A result with one column for each lane combines only what a thread holds, and needs no
    shuffles. A result with one column combines the whole row. `max` ignores NaN. It also takes
    the i32 result of `tile.mma_wait`, in half as many instructions.
  }];
  let arguments = (ins Tile_ReductionAttr:$kind, Tile_Regs:$input);
  let results = (outs Tile_Regs:$result);
  let assemblyFormat = "$kind $input attr-dict `:` functional-type($input, $result)";
}

def Tile_SumRowsOp : Tile_CheckedOp<"sum_rows"> {
  let summary = "Adds up the rows of a warp's f32 tile";
  let arguments = (ins Tile_Regs:$input);
  let results = (outs Tile_Regs:$result);
}

def Tile_SumDiagonalsOp : Tile_CheckedOp<"sum_diagonals"> {
  let summary = "Adds up the diagonals of a warp's 16 rows of f32";
  let description = [{
    The input is a fragment. The result is a row with a column for each lane, and the element in
    row r and column c goes to its column `c - r + 15`.
  }];
  let arguments = (ins Tile_Regs:$input);
  let results = (outs Tile_Regs:$result);
}

def Tile_UnzipOp : Tile_CheckedOp<"unzip", [Pure]> {
  let summary = "The even and the odd columns of a tile. No element leaves its thread";
  let arguments = (ins Tile_Regs:$input);
  let results = (outs Tile_Regs:$even, Tile_Regs:$odd);
}

def Tile_ZipOp : Tile_CheckedOp<"zip", [Pure]> {
  let summary = "The reverse of `tile.unzip`";
  let arguments = (ins Tile_Regs:$even, Tile_Regs:$odd);
  let results = (outs Tile_Regs:$result);
}

def Tile_ColumnsOp : Tile_CheckedOp<"columns", [Pure]> {
  let summary = "Some columns of a tile, from `first` on. No element leaves its thread";
  let arguments = (ins Tile_Regs:$input, I32Attr:$first);
  let results = (outs Tile_Regs:$result);
}

def Tile_JoinOp : Tile_CheckedOp<"join", [Pure]> {
  let summary = "Tiles of one layout, side by side";
  let arguments = (ins Variadic<Tile_Regs>:$inputs);
  let results = (outs Tile_Regs:$result);
}

def Tile_RegroupOp : Tile_CheckedOp<"regroup", [Pure]> {
  let summary = "A fragment with a run of 4, as 8-bit products need. No element leaves its thread";
  let description = [{
    So each 16 columns change their order, to 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15. A product is
    the same if its other operand has that order too, which `tile.transpose_bytes` gives it.
  }];
  let arguments = (ins Tile_Regs:$input);
  let results = (outs Tile_Regs:$result);
}

def Tile_AnyOp : Tile_CheckedOp<"any"> {
  let summary = "Whether any element of a warp's boolean tile is true";
  let arguments = (ins Tile_Regs:$input);
  let results = (outs I1:$result);
}

def Tile_HoldsFiniteOp : Tile_CheckedOp<"holds_finite", [Pure]> {
  let summary = "Whether all that this thread holds of an f16 or bf16 tile is finite";
  let arguments = (ins Tile_Regs:$input);
  let results = (outs I1:$result);
}

def Tile_UnpackBitsOp : Tile_CheckedOp<"unpack_bits", [Pure]> {
  let summary = "A tile of booleans from rows of i32, in which each column has 32 of them";
  let description = [{
    Column c of the result is bit `c % 32` of column `c / 32`. The input has a run of 1, and the
    result's threads and lanes. The result may leave out the last bits.
  }];
  let arguments = (ins Tile_Regs:$input);
  let results = (outs Tile_Regs:$result);
}

def Tile_SpreadOp : Tile_CheckedOp<"spread", [Pure]> {
  let summary = "Moves a row from `lanes 32 run 1` to another layout of one warp";
  let description = [{ The result may be narrower, and then takes the first columns. }];
  let arguments = (ins Tile_Regs:$input);
  let results = (outs Tile_Regs:$result);
}

def Tile_ElementOp : Tile_CheckedOp<"element", [Pure]> {
  let summary = "This thread's element of a tile that has one in each thread";
  let arguments = (ins Tile_Regs:$input);
  let results = (outs Tile_Scalar:$result);
}

def Tile_ConvertOp : Tile_CheckedOp<"convert", [Pure]> {
  let summary = "Converts between f32 and a 16-bit or 8-bit type";
  let description = [{
    Narrowing rounds to nearest, ties to even, and saturates to an 8-bit type. Narrow tiles are
    packed in registers, so they can be converted, multiplied and moved, but not mapped. An 8-bit
    tile whose run is a multiple of 4 also converts straight to f16 or bf16. If the result has
    twice its columns and twice its run, each i8 stands for two i4, the first in its low bits.
  }];
  let arguments = (ins Tile_Regs:$input);
  let results = (outs Tile_Regs:$result);
}

class Tile_ProductOp<string mnemonic> : Tile_CheckedOp<mnemonic> {
  dag operandsOfProduct = (ins AnyTypeOf<[Tile_Regs, Tile_Shared]>:$a, Tile_Shared:$b,
                               Optional<Tile_Regs>:$addend, UnitAttr:$transposeB,
                               UnitAttr:$transposeA);
  let arguments = operandsOfProduct;
}

def Tile_MmaOp : Tile_ProductOp<"mma"> {
  let summary = "A warp's matrix product, `a * b + addend`";
  let description = [{
    `b` may have 8 bits, and is then converted to the type of `a` as it is read. A thread reads
    four neighbouring bytes of it, so the tile that shares its column axis has a run of 4: `a` with
    `transposeB`, and the result without.

    With `nibbles`, each i8 of `b` stands for two neighbouring columns of i4, the first in its low
    bits. That run is then 8.
  }];
  let arguments = !con(operandsOfProduct, (ins UnitAttr:$nibbles));
  let results = (outs Tile_Regs:$result);
}

def Tile_MmaAsyncOp : Tile_ProductOp<"mma_async"> {
  let summary = "Starts a warpgroup's matrix product, `a * b + addend`";
  let description = [{
    A shared `a` has the warpgroup's 64 rows. Tiles in registers have each warp's 16.

    Both operands may have 8 bits. They then need `transposeB`, a shared axis that is a multiple of
    32, and a run of 4 in registers. Two of i8 give i32, exactly. e4m3 and e5m2 mix, and give f32;
    but their sums keep only 13 bits below the largest term, so they must be short.
  }];
  let results = (outs Tile_Pending:$result);
}

def Tile_MmaWaitOp : Tile_CheckedOp<"mma_wait"> {
  let summary = "Waits for a product, and for those started before it";
  let arguments = (ins Tile_Pending:$pending);
  let results = (outs Tile_Regs:$result);
}

#endif
