set(dialect_outputs
  Dialect.h=dialect-decls Dialect.cpp=dialect-defs Enums.h=enum-decls Enums.cpp=enum-defs
  Attrs.h=attrdef-decls Attrs.cpp=attrdef-defs Types.h=typedef-decls Types.cpp=typedef-defs
  Ops.h=op-decls Ops.cpp=op-defs)
treadle_tablegen(attn/Attn.td DIALECT attn OUTPUTS ${dialect_outputs})
treadle_tablegen(tile/Tile.td DIALECT tile OUTPUTS ${dialect_outputs})

treadle_component(treadle_dialect_objects)
treadle_use_mlir(treadle_dialect_objects)
