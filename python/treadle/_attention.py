"""The common kinds of attention, by keyword."""

import functools
import inspect
from collections.abc import Callable
from sys import modules
from typing import Any, Literal, ParamSpec

from treadle._arrays import Array
from treadle._dtypes import dtype_name
from treadle._kernel import ops_for
from treadle._session import session

_P = ParamSpec("_P")


def _implemented(declaration: Callable[_P, Any]) -> Callable[_P, Any]:
    """Gives the declaration a body that handles only the arguments that the caller passed.

    Python would take a microsecond to fill in all the defaults and hand them on.
    """
    attend = session.attention

    @functools.wraps(declaration)
    def attention(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if "out_dtype" in kwargs and kwargs["out_dtype"] is not None:
            kwargs["out_dtype"] = dtype_name(kwargs["out_dtype"], "out_dtype")
        # The native call notices every other tracer by itself.
        if "torch.compiler" not in modules or not modules["torch.compiler"].is_dynamo_compiling():
            results = attend(args, kwargs)
            if results is not NotImplemented:
                return results
        declaration(*args, **kwargs)  # Raises Python's own error if the call does not fit.
        arguments = dict(zip("qkv", args, strict=False), **kwargs)
        return ops_for(arguments.values()).attention(arguments)

    # inspect.getfullargspec does not follow __wrapped__.
    attention.__signature__ = inspect.signature(declaration)  # type: ignore[attr-defined]
    return attention


@_implemented
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    bias: Array | None = None,
    sinks: Array | None = None,
    q_starts: Array | None = None,
    q_lens: Array | None = None,
    kv_starts: Array | None = None,
    kv_lens: Array | None = None,
    page_table: Array | None = None,
    indices: Array | None = None,
    q_positions: int | Array | None = None,
    kv_positions: int | Array | None = None,
    q_scale: float | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    k_steps: Array | None = None,
    v_steps: Array | None = None,
    k_rest: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    out_scale: float | Array | None = None,
    return_lse: bool = False,
    lse: Array | None = None,
    max_q_len: int | None = None,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    stream: Any = None,
    backend: str | None = None,
    target: str | None = None,
    schedule: str | None = None,
    check_values: bool = False,
    deterministic: bool = False,
    precision: Literal["exact", "8bit"] = "exact",
) -> Any:
    """Attention of `q` over `k` and `v`. Gives the output, or `(output, lse)` with `return_lse`.

    Each of them is dense `[batch, seq, heads, dim]`, or ragged `[tokens, heads, dim]` with
    `q_starts` or `kv_starts`. K and V may also be paged `[pages, page_size, heads, dim]`, with
    `page_table` and `kv_lens`, or with `indices`, which list each query's own slots. Any strides
    work.

    A score is scaled, soft-capped, biased and masked, in that order. `causal` is aligned
    bottom-right, and `window=W` keeps keys less than W positions from the query. A row that sees
    no key gives 0. An 8-bit tensor means `stored * scale`. `k_steps` and `v_steps` are such
    factors for each token and head, and beside them uint8 holds two int4. `precision="8bit"` lets
    the tensor cores multiply in 8 bits. docs/python.md has every argument.
    """
