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
    Scalars are `i1`, `i32` (wrapping), `f32` and `f64`, computed with `arith` and `math`.

    Stored elements have builtin types: `f16`, `bf16`, `f32`, `f64`, `f8E4M3FN`, `f8E5M2`, `i8`,
    `ui8`, `i16`, `i32`, `i1` for one-byte booleans, and `index` for a tensor that may be either
    32 or 64 bits wide at run time, whose values saturate to 32 bits when read.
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
  I32EnumCase<"Dense", 0, "dense">,   // [batch, seq, heads, dim]
  I32EnumCase<"Ragged", 1, "ragged">, // [tokens, heads, dim]
  I32EnumCase<"Paged", 2, "paged">    // [pages, page size, heads, dim]
]>;

def Attn_HeadsAttr : AttrDef<Attn_Dialect, "Heads"> {
  let mnemonic = "heads";
  let summary = "A tensor of per-head rows, such as Q";
  let description = [{ `pageSize` is 0 unless the spec pins it. }];
  let parameters = (ins EnumParameter<Attn_Storage>:$storage, "::mlir::Type":$element,
                        "int64_t":$count, "int64_t":$dim,
                        DefaultValuedParameter<"int64_t", "0">:$pageSize);
  let assemblyFormat = "`<` $storage $element `[` $count `,` $dim `]` (`page` $pageSize^)? `>`";
}

def Attn_Scalar : AnyTypeOf<[I1, I32, F32, F64]>;

#endif
