#ifndef TREADLE_ATTENTION_OPS
#define TREADLE_ATTENTION_OPS

include "dialect/attn/AttnBase.td"

def Attn_KeyReduction : Attn_Enum<"KeyReduction", "how the terms of a query's keys are combined", [
  I32EnumCase<"Sum", 0, "sum">,
  I32EnumCase<"WeightedSum", 1, "weighted_sum">, // each times its softmax
  I32EnumCase<"Max", 2, "max">
]>;

def Attn_AttentionOp : Attn_Op<"attention", [IsolatedFromAbove]> {
  let summary = "Attention";
  let description = [{
    Each region is one block with no arguments that ends in `attn.yield`. All but `score` may be
    empty.

    - `query` gives the f32 element of Q at `channel` that enters the dot product.
    - `key` and `value` give those of K and V. In these three and in `output`, `attn.reduce` may
      combine the channels.
    - `keys` gives two i32: the position of the key at `entry` in this query's list, and the length
      of the list. A position outside the request is skipped. Without it a query visits every key.
    - `keep` gives an i1: whether this query sees this key.
    - `score` gives the f32 logit of a kept pair, before `scale`.
    - `scale` gives an f32 factor on the logit that does not depend on the key or the dot product.
      It lies between 2^-126 and 2^126.
    - `sink` gives the f32 logit of an extra key whose value is zero.
    - `weights` gives f32 values of a pair that is seen. The first is a factor on its softmax, or with
      `withoutSoftmax` its whole weight, in which case `score` is 0 and there is no LSE. Each other
      one is a term, which `reductions` combines over the keys to an `attn.row_value`.
    - `dropout` gives an i1, whether this pair's weight stays, and an f32 factor on those that do,
      which depends on no coordinate. The LSE is that of all the weights.
    - `output` gives the f32 element to store at `channel`, from `attn.weighted_sum`. It is rounded
      to the nearest `outType`, ties to even, and saturates if that has 8 bits.
    - `row_results` gives an f32 to store for this row in each tensor of `resultNames`.
    - `bounds` gives two i1 for a box of rows, heads and keys: whether `keep` may hold somewhere in
      it, and whether it surely holds everywhere. It is derived from `keep`.

    With `queryRest`, that many of Q's last channels are an argument of their own, `q_rest`.
    So are those of K with `keyRest`: `k_rest` has the element type of Q.

    `keySteps` and `valueSteps` are the axes, after the tokens, of the f32 arguments `k_steps` and
    `v_steps`: the heads, and perhaps equal groups of the channels of `k` or `v`. An element of those
    then means what is stored times its step, also to `attn.key_element`.

    With `eightBit`, a kernel may round Q, K, V and the weights to 8 bits before it multiplies them.

    With `valuesInKeys`, V is the first channels of K and is not an argument. `parameters` lists
    the scalars and tables. Without it, their uses are not checked.

    With `gradients`, the op is the backward pass, which gives the gradients of those tensors.
    Differentiation then fills the regions `d_query`, `d_score` and so on. Each has
    an `attn.accumulate` for each element that its clause reads and that needs a gradient.
    `d_score` gives the derivative of the logit by the dot product as two factors, of which the
    second does not depend on the key. `d_output` gives the derivative by the weighted sum and, if
    `output` uses any, by each row value. `d_weights` is about the sum of the values of `weights`
    times their `attn.incoming`. It gives that sum's derivatives by the softmax and by the dot
    product. `row_results` has no derivative. That of a clause with an `attn.reduce` starts from the
    gradient of its result, `attn.incoming 0`, and is not multiplied by that again.
  }];
  let arguments = (ins StrAttr:$name, Attn_HeadsAttr:$q, Attn_HeadsAttr:$k, Attn_HeadsAttr:$v,
                       TypeAttr:$outType, UnitAttr:$valuesInKeys,
                       OptionalAttr<Attn_Parameters>:$parameters,
                       OptionalAttr<StrArrayAttr>:$gradients, UnitAttr:$withoutSoftmax,
                       OptionalAttr<StrArrayAttr>:$reductions,
                       OptionalAttr<StrArrayAttr>:$resultNames, OptionalAttr<I32Attr>:$queryRest,
                       UnitAttr:$eightBit, OptionalAttr<I32Attr>:$keyRest,
                       OptionalAttr<DenseI32ArrayAttr>:$keySteps,
                       OptionalAttr<DenseI32ArrayAttr>:$valueSteps);
  let regions = (region MaxSizedRegion<1>:$query, MaxSizedRegion<1>:$key,
                        MaxSizedRegion<1>:$value, MaxSizedRegion<1>:$keys,
                        MaxSizedRegion<1>:$keep, SizedRegion<1>:$score,
                        MaxSizedRegion<1>:$scale, MaxSizedRegion<1>:$sink,
                        MaxSizedRegion<1>:$weights, MaxSizedRegion<1>:$dropout,
                        MaxSizedRegion<1>:$output, MaxSizedRegion<1>:$rowResults,
                        MaxSizedRegion<1>:$bounds, MaxSizedRegion<1>:$dQuery,
                        MaxSizedRegion<1>:$dKey, MaxSizedRegion<1>:$dValue,
                        MaxSizedRegion<1>:$dScore, MaxSizedRegion<1>:$dSink,
                        MaxSizedRegion<1>:$dWeights, MaxSizedRegion<1>:$dOutput);
  let assemblyFormat = [{
    $name `q` $q `k` $k `v` $v `->` $outType attr-dict-with-keyword
    (`query` $query^)? (`key` $key^)? (`value` $value^)? (`keys` $keys^)? (`keep` $keep^)?
    `score` $score (`scale` $scale^)? (`sink` $sink^)? (`weights` $weights^)?
    (`dropout` $dropout^)? (`output` $output^)? (`row_results` $rowResults^)? (`bounds` $bounds^)?
    (`d_query` $dQuery^)? (`d_key` $dKey^)? (`d_value` $dValue^)? (`d_score` $dScore^)?
    (`d_sink` $dSink^)? (`d_weights` $dWeights^)? (`d_output` $dOutput^)?
  }];
  let extraClassDeclaration = [{
    bool computesKeysOrValues() { return !getKey().empty() || !getValue().empty(); }
    /// The channels of the argument `q`.
    int64_t storedQueryDim() { return getQ().getDim() - getQueryRest().value_or(0); }
    int64_t storedKeyDim() { return getK().getDim() - getKeyRest().value_or(0); }
    /// Whether V has steps, of its own or as a slice of K.
    bool valuesHaveSteps() { return getValuesInKeys() ? !!getKeyStepsAttr() : !!getValueStepsAttr(); }
    bool listsKeys() { return !getKeys().empty(); }
    bool hasSoftmax() { return !getWithoutSoftmax(); }
    /// Whether a weight is anything but its softmax.
    bool hasWeightFactor();
    bool outputUsesRowValues();
    llvm::SmallVector<KeyReduction> keyReductions();
    llvm::SmallVector<std::string> rowResultNames();
  }];
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

def Attn_DotOp : Attn_Op<"dot", [Pure]> {
  let summary = "The dot product of this query and this key";
  let results = (outs F32:$result);
  let assemblyFormat = "attr-dict";
}

def Attn_WeightedSumOp : Attn_Op<"weighted_sum", [Pure]> {
  let summary = "The weighted sum of V at this row and channel";
  let results = (outs F32:$result);
  let assemblyFormat = "attr-dict";
}

def Attn_RowValueOp : Attn_Op<"row_value", [Pure]> {
  let summary = "One of the `reductions` over the keys that this query sees";
  let description = [{ With no key a sum is 0, and a maximum -inf. A maximum ignores NaN. }];
  let arguments = (ins I32Attr:$index);
  let results = (outs F32:$result);
  let assemblyFormat = "$index attr-dict";
}

def Attn_SoftmaxOp : Attn_Op<"softmax", [Pure]> {
  let summary = "The softmax of this pair's logit, in `d_weights`";
  let results = (outs F32:$result);
  let assemblyFormat = "attr-dict";
}

def Attn_IncomingOp : Attn_Op<"incoming", [Pure]> {
  let summary = "The gradient of a clause's result (0) or, in `d_weights`, of a row value (from 1)";
  let arguments = (ins I32Attr:$index);
  let results = (outs F32:$result);
  let assemblyFormat = "$index attr-dict";
}

def Attn_QueryElementOp : Attn_Op<"query_element", [Pure]> {
  let summary = "An element of this row of Q as stored, or 0 for a channel outside it";
  let arguments = (ins I32:$channel);
  let results = (outs F32:$result);
  let assemblyFormat = "`[` $channel `]` attr-dict";
}

def Attn_KeyElementOp : Attn_Op<"key_element", [Pure]> {
  let summary = "An element of this row of K or V as stored, or 0 for a channel outside it";
  let arguments = (ins StrAttr:$tensor, I32:$channel);
  let results = (outs F32:$result);
  let assemblyFormat = "$tensor `[` $channel `]` attr-dict";
}

#endif
