#ifndef TREADLE_ATTN_BASE
#define TREADLE_ATTN_BASE

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Attn_Dialect : Dialect {
  let name = "attn";
  let cppNamespace = "::treadle::attn";
  let summary = "What a kernel computes, with nothing of how";
  let description = [{
    A kernel is one op whose regions are pure scalar functions of coordinates and arguments.
    Scalars are `i1`, `i32` and `i64` (which wrap), `f32` and `f64`, computed with `arith` and `math`.

    Stored elements have builtin types: `f16`, `bf16`, `f32`, `f64`, `f8E4M3FN`, `f8E5M2`, `i8`,
    `ui8`, `i16`, `i32`, `i64`, `i1` for one-byte booleans, and `index` for a tensor that may be
    32 or 64 bits wide at run time, whose values saturate to 32 bits when read. K, V and a
    transform's targets may also hold `i4`, two in a byte, the even channel in the low bits.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::math::MathDialect"];
  let useDefaultAttributePrinterParser = 1;
}

class Attn_Op<string mnemonic, list<Trait> traits = []> : Op<Attn_Dialect, mnemonic, traits>;

class Attn_Enum<string name, string summary, list<I32EnumCase> cases>
    : I32Enum<name, summary, cases> {
  let cppNamespace = "::treadle::attn";
}

def Attn_Storage : Attn_Enum<"Storage", "how a tensor of heads lies in memory", [
  I32EnumCase<"Dense", 0, "dense">,    // [batch, seq, heads, dim]
  I32EnumCase<"Ragged", 1, "ragged">,  // [tokens, heads, dim]
  I32EnumCase<"Paged", 2, "paged">,    // [pages, page size, heads, dim]
  I32EnumCase<"Indexed", 3, "indexed"> // the same, and each request has all its slots as keys
]>;

def Attn_HeadsAttr : AttrDef<Attn_Dialect, "Heads"> {
  let mnemonic = "heads";
  let summary = "A tensor of per-head rows, such as Q";
  let description = [{ `pageSize` is 0 unless the spec pins it. }];
  let parameters = (ins EnumParameter<Attn_Storage>:$storage, "::mlir::Type":$element,
                        "int64_t":$count, "int64_t":$dim,
                        DefaultValuedParameter<"int64_t", "0">:$pageSize);
  let assemblyFormat = "`<` $storage $element `[` $count `,` $dim `]` (`page` $pageSize^)? `>`";
  let extraClassDeclaration = [{
    bool hasPages() const {
      return getStorage() == Storage::Paged || getStorage() == Storage::Indexed;
    }
  }];
}

def Attn_ParameterKind : Attn_Enum<"ParameterKind", "what a parameter is", [
  I32EnumCase<"Scalar", 0, "scalar">,
  I32EnumCase<"Table", 1, "table">,
  I32EnumCase<"Dense", 2, "dense">,
  I32EnumCase<"Ragged", 3, "ragged">,
  I32EnumCase<"Paged", 4, "paged">
]>;

def Attn_ParameterAttr : AttrDef<Attn_Dialect, "Parameter"> {
  let mnemonic = "parameter";
  let summary = "A run-time argument that a spec declares";
  let description = [{
    A table's `shape` has all its axes, where -1 is any size, -2 the batch, -3 the tokens,
    -4 attention's queries and -5 its keys. That of a dense, ragged or paged tensor has the axes
    after its tokens: none, heads, or heads and dim.
  }];
  let parameters = (ins "::mlir::StringAttr":$name, EnumParameter<Attn_ParameterKind>:$kind,
                        "::mlir::Type":$element,
                        OptionalArrayRefParameter<"int64_t">:$shape,
                        DefaultValuedParameter<"int64_t", "0">:$pageSize,
                        OptionalParameter<"::mlir::Attribute">:$fallback);
  let assemblyFormat = [{
    `<` $name $kind $element (`[` $shape^ `]`)? (`page` $pageSize^)? (`=` $fallback^)? `>`
  }];
  let extraClassDeclaration = [{
    static constexpr int64_t anyAxis = -1, batchAxis = -2, tokensAxis = -3, queriesAxis = -4,
                             keysAxis = -5;
    /// Whether it has one element, head or row of heads for each token.
    bool followsTokens() const {
      return getKind() == ParameterKind::Dense || getKind() == ParameterKind::Ragged;
    }
  }];
}

def Attn_Parameters : TypedArrayAttrBase<Attn_ParameterAttr, "parameters">;

def Attn_Scalar : AnyTypeOf<[I1, I32, I64, F32, F64]>;

#endif
