#ifndef TREADLE_TRANSFORM_OPS
#define TREADLE_TRANSFORM_OPS

include "dialect/attn/AttnBase.td"

def Attn_PairOrder : Attn_Enum<"PairOrder", "which channels form a pair", [
  I32EnumCase<"Halves", 0, "halves">,          // n and n + dim / 2
  I32EnumCase<"Interleaved", 1, "interleaved"> // 2n and 2n + 1
]>;

def Attn_PairingAttr : AttrDef<Attn_Dialect, "Pairing"> {
  let mnemonic = "pairing";
  let summary = "The pairs among `dim` channels that start at `offset`";
  let parameters = (ins EnumParameter<Attn_PairOrder>:$order, "int64_t":$dim,
                        DefaultValuedParameter<"int64_t", "0">:$offset);
  let assemblyFormat = "`<` $order $dim (`at` $offset^)? `>`";
}

def Attn_Reduction : Attn_Enum<"Reduction", "how a row's channels are combined", [
  I32EnumCase<"Sum", 0, "sum">,
  I32EnumCase<"Max", 1, "max">
]>;

def Attn_ReductionAttr : EnumAttr<Attn_Dialect, Attn_Reduction, "reduction">;

def Attn_TransformOp : Attn_Op<"transform", [IsolatedFromAbove]> {
  let summary = "Rewrites rows of heads, token by token";
  let description = [{
    The body is one block that ends in an empty `attn.yield`. Each value in it is a function of the
    coordinates `request`, `q_row` (the token), `q_head` and `channel`. Each `attn.store` evaluates
    its operands at every element of its target. The tensors behind one store have the same heads
    and dim, and none of them is the target of another store.

    `outputs` are parameters too: those that a front end may allocate.

    With `gradients`, the op stands for the backward pass, which gives the gradients of those
    parameters. Differentiation makes that a transform like any other.
  }];
  let arguments = (ins StrAttr:$name, Attn_Parameters:$parameters, Attn_Parameters:$outputs,
                       OptionalAttr<StrArrayAttr>:$gradients);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$name $parameters `->` $outputs attr-dict-with-keyword $body";
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

class Attn_InTransformOp<string mnemonic, list<Trait> traits = []>
    : Attn_Op<mnemonic, traits # [HasParent<"TransformOp">]>;

def Attn_LoadOp : Attn_InTransformOp<"load", [Pure]> {
  let summary = "The element of a dense or ragged tensor at these coordinates, before any store";
  let arguments = (ins StrAttr:$tensor);
  let results = (outs Attn_Scalar:$result);
  let assemblyFormat = "$tensor attr-dict `:` type($result)";
}

def Attn_StoreOp : Attn_InTransformOp<"store"> {
  let summary = "Writes a tensor's element at these coordinates";
  let description = [{
    The value is rounded to nearest, ties to even, and saturates if the tensor has 8 bits or 4. A
    paged tensor takes a `slot`: a page and a row in it. Nothing is written if either is out of
    bounds. The value is an `i32` if the tensor holds those, and else an `f32`.
  }];
  let arguments = (ins StrAttr:$tensor, AnyTypeOf<[F32, I32]>:$value, Variadic<I32>:$slot);
  let assemblyFormat = [{
    $tensor (`[` $slot^ `]`)? `,` $value `` custom<TypeUnlessF32>(type($value)) attr-dict
  }];
}

def Attn_PairOp : Attn_InTransformOp<"pair", [Pure]> {
  let summary = "The index of the pair that `attn.rotate` is turning";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Attn_RotateOp : Attn_InTransformOp<"rotate", [Pure]> {
  let summary = "Turns each pair (a, b) of a row into (a cos - b sin, b cos + a sin)";
  let description = [{
    Other channels pass through. `cos` and `sin` may depend on the pair, but not on the channel.
  }];
  let arguments = (ins F32:$row, F32:$cos, F32:$sin, Attn_PairingAttr:$pairing);
  let results = (outs F32:$result);
  let assemblyFormat = "$pairing $row `,` $cos `,` $sin attr-dict";
}

def Attn_ReduceOp : Attn_Op<"reduce", [Pure]> {
  let summary = "Combines the channels of a row. `max` ignores NaN";
  let arguments = (ins Attn_ReductionAttr:$kind, F32:$row);
  let results = (outs F32:$result);
  let assemblyFormat = "$kind $row attr-dict";
}

def Attn_SearchOp : Attn_InTransformOp<"search", [Pure]> {
  let summary = "The last index of a sorted table whose element is at most `value`, or -1";
  let description = [{ If the table is not sorted, it is -1 or some index of the table. }];
  let arguments = (ins StrAttr:$table, I32:$value, TypeAttr:$stored);
  let results = (outs I32:$result);
  let assemblyFormat = "$table `,` $value attr-dict `:` $stored";
}

#endif
