"""Rotary position embeddings."""

from collections.abc import Mapping
from typing import Any

from treadle import _native
from treadle._arrays import Array, broadcast, describe, plain_number
from treadle._errors import ArgumentError
from treadle._kernel import Kernel, Recipe
from treadle._session import remembered

_DEFAULT_THETA = 1e4
_CONTEXT = "original_max_position_embeddings"
_MAXIMUM = "max_position_embeddings"

#: For each of Hugging Face's types, its op spec and the keys that it cannot do without.
_SCALINGS: dict[str, tuple[type | None, tuple[str, ...]]] = {
    "default": (None, ()),
    "mrope": (None, ()),
    "linear": (_native.LinearScaling, ("factor",)),
    "dynamic": (_native.DynamicScaling, ("factor", _MAXIMUM)),
    "llama3": (_native.Llama3Scaling, ("factor", "low_freq_factor", "high_freq_factor", _CONTEXT)),
    "yarn": (_native.YarnScaling, ("factor", _CONTEXT)),
    "longrope": (_native.LongRopeScaling, ("short_factor", "long_factor", "factor", _CONTEXT)),
}


def _scaling_spec(keys: dict[str, Any]) -> object:
    kind = keys.pop("rope_type", keys.get("type", "default"))
    if keys.pop("type", kind) not in (kind, "mrope"):
        raise ArgumentError("'scaling' has a 'type' that differs from its 'rope_type'")
    if kind not in _SCALINGS:
        raise ArgumentError(f"'scaling' has the type {kind!r}; known are {', '.join(_SCALINGS)}")
    # A model keeps max_position_embeddings beside the dict. These are its two uses.
    if kind == "dynamic" and _CONTEXT in keys:
        keys.setdefault(_MAXIMUM, keys.pop(_CONTEXT))
    if kind in ("yarn", "longrope") and _MAXIMUM in keys and keys.get(_CONTEXT):
        keys.setdefault("factor", keys.pop(_MAXIMUM) / keys[_CONTEXT])

    spec_type, required = _SCALINGS[kind]
    spec = spec_type() if spec_type else None
    known = [name for name in dir(spec) if not name.startswith("_")]
    for key, value in keys.items():
        if key not in known:
            raise ArgumentError(
                f"'scaling' of type {kind} has the unknown key {key!r}; "
                f"it takes {', '.join(known) or 'none'}"
            )
        try:
            setattr(spec, key, value)
        except TypeError:
            raise ArgumentError(f"'scaling' cannot have {value!r} for {key!r}") from None
    if missing := [key for key in required if key not in keys]:
        raise ArgumentError(f"'scaling' of type {kind} needs {' and '.join(missing)}")
    return spec


def _reconcile(argument: str, given: Any, default: Any, key: str, implied: Any) -> Any:
    if given not in (default, implied):
        raise ArgumentError(f"'{argument}' is {given}, but {key!r} in 'scaling' makes it {implied}")
    return implied


@remembered
def _recipe(*items: tuple[str, Any]) -> tuple[tuple[Any, ...], bool]:
    """The recipe for these fields of the op spec, and whether its kernel takes `seq_len`."""
    fields = dict(items)
    keys = {key: value for key, value in fields["scaling"] if value is not None}
    if theta := keys.pop("rope_theta", None):
        fields["theta"] = _reconcile("theta", fields["theta"], _DEFAULT_THETA, "rope_theta", theta)
    if share := keys.pop("partial_rotary_factor", None):
        given, implied = fields["rotary_dim"], int(fields["dim"] * share)
        fields["rotary_dim"] = _reconcile("rotary_dim", given, 0, "partial_rotary_factor", implied)
    fields["sections"] = keys.pop("mrope_section", ())
    scaling = fields["scaling"] = _scaling_spec(keys)
    if fields["cos_sin"] and (scaling or fields["theta"] != _DEFAULT_THETA):
        raise ArgumentError("'cos_sin' replaces 'theta' and 'scaling', so they cannot be given too")
    try:
        source = _native.rope_source(**fields)
    except TypeError:
        raise ArgumentError("'rotary_dim' and 'mrope_section' must hold small integers") from None
    takes_length = isinstance(scaling, _native.DynamicScaling | _native.LongRopeScaling)
    return tuple(Recipe.of(source)), takes_length


def _frozen(scaling: Mapping[str, Any] | None) -> tuple[tuple[str, Any], ...]:
    if not isinstance(scaling, Mapping | None):
        raise ArgumentError(f"'scaling' must be a dict, not {type(scaling).__name__}")
    items = (scaling or {}).items()
    return tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in items)


def rope(
    q: Array,
    k: Array | None,
    positions: Array,
    *,
    theta: float = _DEFAULT_THETA,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    scaling: Mapping[str, Any] | None = None,
    cos_sin: Array | None = None,
    inplace: bool = False,
    seq_len: int | None = None,
    stream: Any = None,
    backend: str | None = None,
    target: str | None = None,
) -> tuple[Array, Array | None]:
    """Rotates the first `rotary_dim` channels of `q` and `k` in one launch, and gives both.

    They are `[tokens, heads, dim]` with `positions` `[tokens]`, or `[batch, seq, heads, dim]` with
    `[batch, seq]` or `[seq]`. `k` may be None. `scaling` is a Hugging Face `rope_scaling` dict.
    `cos_sin` is a table `[positions, rotary_dim]` of cosines, then sines, to use instead.

    Dynamic NTK and LongRoPE depend on `seq_len`, the greatest position plus 1. Without it they
    read `positions` back, which waits for the GPU.
    """
    layouts = "[tokens, heads, dim]", "[batch, seq, heads, dim]"
    shape, dtype = describe("q", q, *layouts)
    if not isinstance(theta, int | float) and plain_number(theta) is None:
        raise ArgumentError(f"'theta' must be a number, not {type(theta).__name__}")
    if rotary_dim == 0:
        raise ArgumentError("'rotary_dim' must be positive, or None for all channels")
    table = None if cos_sin is None else describe("cos_sin", cos_sin, "[positions, rotary_dim]")
    recipe, takes_length = _recipe(
        ("dtype", dtype),
        ("dense", len(shape) == 4),
        ("q_heads", shape[-2]),
        ("k_heads", 0 if k is None else describe("k", k, *layouts)[0][-2]),
        ("dim", shape[-1]),
        ("rotary_dim", rotary_dim or 0),
        ("interleaved", bool(interleaved)),
        ("theta", float(theta)),
        ("scaling", _frozen(scaling)),
        ("cos_sin", table and table[1]),
        ("in_place", bool(inplace)),
    )
    if len(shape) == 4 and tuple(getattr(positions, "shape", ())) in (shape[1:2], (1, shape[1])):
        positions = broadcast(positions, shape[:2])
    arguments = {"q": q, "k": k, "positions": positions, "cos_sin": cos_sin}
    if takes_length:
        if seq_len is None:
            seq_len = 0 if 0 in shape else int(positions.max()) + 1
        arguments["seq_len"] = seq_len
    given = {name: value for name, value in arguments.items() if value is not None}
    results = Kernel(Recipe(*recipe), backend, target)(**given, stream=stream)
    if inplace:
        return q, k
    return (results, None) if k is None else results
