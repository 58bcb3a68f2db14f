#ifndef TREADLE_SCALAR_OPS
#define TREADLE_SCALAR_OPS

include "dialect/attn/AttnBase.td"

def Attn_Coordinate : Attn_Enum<"Coordinate", "a coordinate of the element being computed", [
  I32EnumCase<"Request", 0, "request">,
  I32EnumCase<"QLen", 1, "q_len">,
  I32EnumCase<"KvLen", 2, "kv_len">,
  I32EnumCase<"QStart", 3, "q_start">,   // the request's first token if Q is ragged, else 0
  I32EnumCase<"KvStart", 4, "kv_start">, // the same for K
  I32EnumCase<"KHead", 5, "k_head">,
  I32EnumCase<"QHead", 6, "q_head">,
  I32EnumCase<"QRow", 7, "q_row">,
  I32EnumCase<"QPos", 8, "q_pos">,       // kv_len - q_len + q_row
  I32EnumCase<"KPos", 9, "k_pos">,
  I32EnumCase<"Channel", 10, "channel">
]>;

def Attn_CoordinateAttr : EnumAttr<Attn_Dialect, Attn_Coordinate, "coordinate">;

def Attn_YieldOp : Attn_Op<"yield", [Pure, Terminator]> {
  let summary = "Ends a region with its results";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Attn_CoordOp : Attn_Op<"coord", [Pure]> {
  let summary = "A coordinate";
  let arguments = (ins Attn_CoordinateAttr:$which);
  let results = (outs I32:$result);
  let assemblyFormat = "$which attr-dict";
}

def Attn_CoordRangeOp : Attn_Op<"coord_range", [Pure]> {
  let summary = "The least and greatest value of a coordinate in the box that `bounds` judges";
  let description = [{ Only `q_head`, `q_row`, `q_pos` and `k_pos` vary within a box. }];
  let arguments = (ins Attn_CoordinateAttr:$which);
  let results = (outs I32:$low, I32:$high);
  let assemblyFormat = "$which attr-dict";
}

def Attn_ArgOp : Attn_Op<"arg", [Pure]> {
  let summary = "A scalar argument";
  let arguments = (ins StrAttr:$name);
  let results = (outs Attn_Scalar:$result);
  let assemblyFormat = "$name attr-dict `:` type($result)";
}

def Attn_ExtentOp : Attn_Op<"extent", [Pure]> {
  let summary = "The size of an axis of a table";
  let arguments = (ins StrAttr:$table, I32Attr:$axis);
  let results = (outs I32:$result);
  let assemblyFormat = "$table `,` $axis attr-dict";
}

def Attn_ReadOp : Attn_Op<"read", [Pure]> {
  let summary = "An element of a table, or 0 outside its bounds";
  let arguments = (ins StrAttr:$table, Variadic<I32>:$indices, TypeAttr:$stored);
  let results = (outs Attn_Scalar:$result);
  let assemblyFormat = "$table `[` $indices `]` attr-dict `:` $stored `->` type($result)";
}

def Attn_ReadRangeOp : Attn_Op<"read_range", [Pure, SameVariadicOperandSize]> {
  let summary = "Bounds on what `attn.read` gives over a box of indices, both ends included";
  let description = [{
    For tables of integers and booleans. The bounds need not be tight: a box that is too large to
    scan gives the whole range of i32.
  }];
  let arguments = (ins StrAttr:$table, Variadic<I32>:$first, Variadic<I32>:$last,
                       TypeAttr:$stored);
  let results = (outs I32:$low, I32:$high);
  let assemblyFormat = "$table `[` $first `]` `to` `[` $last `]` attr-dict `:` $stored";
}

#endif
