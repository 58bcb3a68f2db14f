"""The kernel of `attention`, described by dtypes and sizes."""

from dataclasses import dataclass
from typing import Any, Literal

from treadle import _native
from treadle._arguments import count
from treadle._dtypes import dtype_name
from treadle._errors import ArgumentError
from treadle._kernel import Kernel, Values
from treadle._recipe import Recipe

#: A float, an f32 array with one element, or one with an element for each head.
ScaleKind = Literal["number", "tensor", "heads"] | None
#: An int, or an array with no axes, with one or with two.
PositionsKind = Literal["number", "tensor", "tokens", "requests"] | None


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """What the code of a call of `attention` depends on. Making one checks nothing.

    A field that is named like a keyword of `attention` says whether, or how, that is given.
    """

    heads: int
    dim: int
    #: By default `heads`.
    kv_heads: int | None = None
    #: By default `dim`.
    v_dim: int | None = None
    #: Whether V is the view `k[..., :v_dim]`.
    values_in_keys: bool = False
    dtype: Any = "bf16"
    #: By default `dtype`.
    kv_dtype: Any = None
    out_dtype: Any = None
    q_layout: Literal["dense", "ragged"] = "dense"
    kv_layout: Literal["dense", "ragged", "paged"] = "dense"
    causal: bool = False
    window: bool = False
    softcap: bool = False
    #: Whether they are `[heads]` or `[batch, heads]`.
    alibi_slopes: Literal["heads", "requests"] | None = None
    #: Their dtype.
    sinks: Any = None
    #: Whether they are `[tokens, k]` or `[batch, seq, k]`. K and V are then paged.
    indices: Literal["tokens", "requests"] | None = None
    q_positions: PositionsKind = None
    kv_positions: PositionsKind = None
    q_scale: ScaleKind = None
    k_scale: ScaleKind = None
    v_scale: ScaleKind = None
    out_scale: ScaleKind = None
    precision: Literal["exact", "8bit"] = "exact"
    #: True for a step for each token and head, or the size of their last axis of groups.
    k_steps: bool | int = False
    v_steps: bool | int = False
    #: Its channels, which `dim` includes.
    k_rest: int = 0

    def compile(self, *, backend: str | None = None, target: str | None = None) -> Kernel:
        """The kernel that such calls of `attention` run, so preparing it prepares them."""

        def size(name: str, usual: int = 0) -> int:
            return usual if getattr(self, name) is None else count(name, getattr(self, name))

        def dtype(name: str) -> str | None:
            return None if getattr(self, name) is None else dtype_name(getattr(self, name), name)

        def kind(name: str) -> str | None:
            if not isinstance(value := getattr(self, name), str | None):
                raise ArgumentError(f"'{name}' must be a str, not {type(value).__name__}")
            return value

        def steps(name: str) -> int | None:
            value = getattr(self, name)
            return (0 if value else None) if isinstance(value, bool) else size(name) or None

        rest = size("k_rest")
        heads, dim, q_dtype = size("heads"), size("dim"), dtype_name(self.dtype, "dtype")
        kv, kv_layout = (dtype("kv_dtype") or q_dtype, size("kv_heads", heads)), kind("kv_layout")
        keys = kv_layout or "", kind("k_scale"), steps("k_steps")
        values = kv_layout, kind("v_scale"), steps("v_steps")
        source = _native.attention_source(
            _native.heads_spec(q_dtype, heads, dim, kind("q_layout") or "", kind("q_scale"), None),
            _native.heads_spec(*kv, dim - rest, *keys),
            _native.heads_spec(*kv, size("v_dim", dim), *values),
            *map(bool, (self.values_in_keys, self.causal, self.window, self.softcap)),
            *(kind("alibi_slopes"), dtype("sinks"), dtype("out_dtype"), kind("out_scale")),
            *(kind("indices"), kind("q_positions"), kind("kv_positions")),
            kind("precision") or "exact",
            rest,
        )
        return Kernel(Recipe.of(source), backend, target)

    def why_unsupported(
        self, *, device: int | None = 0, target: str | None = None, **traits: Values
    ) -> str | None:
        """As that of a kernel, but also gives the reason why there is no such kernel."""
        try:
            kernel = self.compile()
        except ArgumentError as error:
            return str(error)
        return kernel.why_unsupported(device=device, target=target, **traits)
