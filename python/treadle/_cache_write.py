"""Writing K and V into a paged cache."""

import operator
from collections.abc import Mapping
from typing import Any

from treadle import _native
from treadle._arguments import number
from treadle._arrays import Array, describe
from treadle._dtypes import dtype_name
from treadle._errors import ArgumentError
from treadle._kernel import Kernel
from treadle._recipe import Recipe
from treadle._rope import DEFAULT_THETA, bind_rope
from treadle._tracers import remembered
from treadle._warm import launch, warm

_LAYOUTS = "[tokens, heads, dim]", "[batch, seq, heads, dim]"
Scale = float | Array | None


def _scale(name: str, value: Any, arguments: dict[str, Any]) -> str | None:
    """Adds it to the arguments, and gives its kind."""
    if value is None:
        return None
    if not hasattr(value, "__dlpack__") or not hasattr(value, "shape"):
        arguments[name] = number(name, value)
        return "number"
    arguments[name] = value.reshape(1) if len(value.shape) == 0 else value
    return "tensor" if arguments[name].shape[0] == 1 else "heads"


def _steps(name: str, value: Array | None, arguments: dict[str, Any]) -> int:
    """Adds them to the arguments, and gives their number for each token and head."""
    if value is None:
        return 0
    shape = describe(name, value, "[pages, page_size, heads]", "[pages, page_size, heads, groups]")[
        0
    ]
    groups = operator.index(shape[3]) if len(shape) == 4 else 1
    if groups == 0:
        raise ArgumentError(f"'{name}' has no groups")
    if groups == 1:
        arguments[name] = value if len(shape) == 3 else value[..., 0]
    else:
        arguments |= {f"{name}{group}": value[..., group] for group in range(groups)}
    return groups


def _bind_cache(
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    slots: Array,
    k_scale: Scale,
    v_scale: Scale,
    k_steps: Array | None,
    v_steps: Array | None,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The op spec's fields from the head dim of V on, and the arguments for them."""
    if (v is None) != (v_cache is None):
        raise ArgumentError("'v' and 'v_cache' go together: give both, or None for both")
    dtype = describe("k_cache", k_cache, "[pages, page_size, heads, dim]")[1]
    arguments, dim = {"k_cache": k_cache, "slots": slots}, 0
    if v is not None:
        arguments |= {"v": v, "v_cache": v_cache}
        dim = operator.index(describe("v", v, *_LAYOUTS)[0][-1])
        if dim == 0:
            raise ArgumentError("'v' has no channels; pass None for it and for 'v_cache'")
    kinds = _scale("k_scale", k_scale, arguments), _scale("v_scale", v_scale, arguments)
    steps = _steps("k_steps", k_steps, arguments), _steps("v_steps", v_steps, arguments)
    return (dim, dtype, *kinds, *steps), arguments


@remembered
def _recipe(*fields: Any) -> tuple[Any, ...]:
    return tuple(Recipe.of(_native.cache_write_source(*fields)))


@warm
def write_cache(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    slots: Array,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_steps: Array | None = None,
    v_steps: Array | None = None,
    k_rest: Array | None = None,
    stream: Any = None,
    backend: str | None = None,
    target: str | None = None,
) -> None:
    """Writes each token's K and V at its slot, `page * page_size + offset`, in one launch.

    They are `[tokens, heads, dim]` with `slots` `[tokens]`, or `[batch, seq, heads, dim]` with
    `[batch, seq]`. The caches are `[pages, page_size, heads, dim]`. A slot outside them, such as
    -1, is skipped. What is stored is the value over its scale, in the caches' dtype.

    `k_steps` and `v_steps`, f32 `[pages, page_size, heads]` or with a last axis of groups, are
    written too: each is chosen so that its channels fill the caches' dtype, which may then be uint8
    for two int4. `k_rest` is a cache that takes the last channels of K as they are.
    """
    shape, dtype = describe("k", k, *_LAYOUTS)
    fields, arguments = _bind_cache(v, k_cache, v_cache, slots, k_scale, v_scale, k_steps, v_steps)
    heads, dim = map(operator.index, shape[-2:])
    rest = 0
    if k_rest is not None:
        rest = operator.index(describe("k_rest", k_rest, "[pages, page_size, heads, dim]")[0][-1])
        if not 0 < rest < dim:
            raise ArgumentError(f"'k_rest' must have some of the {dim} channels of k, not {rest}")
        arguments |= {"k_rest": k_rest, "k_last": k[..., dim - rest :]}
        k = k[..., : dim - rest]
    recipe = Recipe(*_recipe(dtype, len(shape) == 4, heads, dim - rest, *fields, rest))
    launch(Kernel(recipe, backend, target), k=k, **arguments, stream=stream)


@warm
def rope_and_write_cache(
    q: Array,
    k: Array,
    v: Array | None,
    positions: Array,
    k_cache: Array,
    v_cache: Array | None,
    slots: Array,
    *,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    norm_eps: float = 1e-6,
    theta: float = DEFAULT_THETA,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    scaling: Mapping[str, Any] | None = None,
    cos_sin: Array | None = None,
    seq_len: int | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_steps: Array | None = None,
    v_steps: Array | None = None,
    q_dtype: Any = None,
    inplace: bool = False,
    stream: Any = None,
    backend: str | None = None,
    target: str | None = None,
) -> Array:
    """An RMS norm of each head, `rope` and `write_cache` in one launch. Gives the new Q.

    `q_norm` and `k_norm` are the norms' weights, `[dim]`; without them there is no norm. The new
    Q is divided by `q_scale`, and has `q_dtype`. With `inplace` it overwrites `q`, but never `k`.
    """
    describe("k", k, *_LAYOUTS)
    fields, arguments = _bind_cache(v, k_cache, v_cache, slots, k_scale, v_scale, k_steps, v_steps)
    fields += (
        None if q_dtype is None else dtype_name(q_dtype, "q_dtype"),
        _scale("q_scale", q_scale, arguments),
    )
    for name, weights in ("q_norm", q_norm), ("k_norm", k_norm):
        fields += (None if weights is None else describe(name, weights, "[dim]")[1],)
        if weights is not None:
            arguments |= {name: weights, "norm_eps": number("norm_eps", norm_eps)}
    settings = theta, rotary_dim, interleaved, scaling, cos_sin, inplace, seq_len
    recipe, rotated = bind_rope(q, k, positions, *settings, fields)
    result = launch(Kernel(recipe, backend, target), **rotated, **arguments, stream=stream)
    return q if inplace else result
