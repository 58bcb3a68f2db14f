"""Calls on JAX's arrays and tracers. They are checked here, and launched by XLA."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle import _native
from treadle._arrays import Array, Outline, is_jax, is_plain_jax_array, on_gpu, plain_number, scalar
from treadle._dtypes import dtype_name
from treadle._errors import ArgumentError, UnsupportedError
from treadle._jax_launch import Launch, Tensor, function_of, obstacle, register
from treadle._recipe import Recipe, parse
from treadle._session import session

#: The scalars of `attention` that may be traced, each with the table that it then becomes.
_TABLES = {"scale": "f32[]", "softcap": "f32[]", "window": "index[]"}
_OPTIONS = ("backend", "target", "check_values")
#: Gives the results of the native call on this stream, or NotImplemented.
_Direct = Callable[[int], Any]


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_array(value: Any) -> bool:
    return is_jax(value) or isinstance(value, np.ndarray)


def _is_foreign(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not _is_array(value)


def _plain_array(arguments: dict[str, Any]) -> jax.Array | None:
    """The first of JAX's arrays, if the native call can use the memory of them all."""
    own = [x for x in arguments.values() if is_jax(x)]
    return own[0] if own and all(map(is_plain_jax_array, own)) else None


def _call_directly(direct: _Direct, array: jax.Array) -> Any:
    return direct(array.device.get_stream_for_external_ready_events() if on_gpu(array) else 0)


def _unless_for_xla(direct: _Direct, arguments: dict[str, Any], must: bool) -> Any:
    """Makes the native call where XLA would gain nothing, or could not do what is asked."""
    array = _plain_array(arguments)
    if array is None and _native.rehearsing() and not any(map(_is_traced, arguments.values())):
        raise UnsupportedError(
            "prepare, workspace_bytes and spec_of cannot take a jax.Ref or a sharded array"
        )
    if array is not None and (
        must
        or obstacle()
        or not on_gpu(array)  # Ctrl-C can stop the native call.
        or _native.rehearsing()
        or arguments.get("workspace") is not None
        or any(map(_is_foreign, arguments.values()))
    ):
        # Inside jax.jit even this gives NotImplemented, since a new array is a tracer.
        return _call_directly(direct, array)
    return NotImplemented


def _hand_to_xla(stream: Any, workspace: Any) -> None:
    register()
    for name, value in ("stream", stream), ("workspace", workspace):
        if value is not None:
            raise UnsupportedError(
                f"'{name}' cannot be given under jax.jit or another of JAX's transformations, nor "
                "with a jax.Ref or a sharded array: XLA runs such a call; leave it out"
            )


def _rehearse(call: Callable[[], Any]) -> Any:
    """Checks a native call and generates its code. Gives its results, unwritten."""
    results = []
    _native.rehearse(lambda: results.append(call()), True)
    return results[0]


def _outline(name: str, array: Array) -> Outline:
    if not all(isinstance(size, int) for size in array.shape):
        raise UnsupportedError(
            f"'{name}' has the symbolic shape {array.shape}; give it fixed sizes"
        )
    return Outline(array.shape, dtype_name(array.dtype, name))


def _as_operand(name: str, array: Array) -> Array:
    if _is_foreign(array):
        kind = f"{type(array).__module__}.{type(array).__name__}"
        raise ArgumentError(f"'{name}' is a {kind}, but XLA runs this call; pass a JAX array")
    if not isinstance(array, np.ndarray):
        return array
    # JAX narrows 64-bit types unless jax_enable_x64 is set.
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and not np.array_equal(array.astype(dtype), array, equal_nan=True):
        raise ArgumentError(f"'{name}' holds {array.dtype}, which JAX would round to {dtype}")
    return array.astype(dtype, copy=False)


def _folding(recipe: Recipe, outlines: dict[str, Outline]) -> Collection[str]:
    """The tensors whose first axis counts independent requests or tokens.

    Only Treadle's own specs are known to have any: others may use `request` or `token`.
    """
    if recipe.file in ("<rope>", "<merge>"):
        return outlines.keys() - {"cos_sin"}
    if recipe.file != "<attention>" or outlines.keys() & {"q_starts", "kv_starts"}:
        return ()
    if "indices" in outlines:
        return {"q", "indices", "out", "lse"}
    names = {"q", "bias", "kv_lens", "page_table", "out", "lse"}
    for name in outlines.keys() & {"alibi_slopes", "q_positions", "kv_positions"}:
        names |= {name} if len(outlines[name].shape) == 2 else set()
    return names if "page_table" in outlines else names | {"k", "v"}


@functools.lru_cache(maxsize=256)
def _plan(recipe: Recipe, options: Any, items: tuple[tuple[str, Any, type], ...]) -> Launch:
    """Checks a call on outlines of its arrays. A float comes as its repr."""
    native = parse(recipe)
    parameters = {parameter.name: parameter for parameter in native.parameters()}
    values = {name: float(value) if kind is float else value for name, value, kind in items}
    made = _rehearse(lambda: native.call((), values, (None, None, "reference", None, False, None)))

    given = {name: value for name, value in values.items() if isinstance(value, Outline)}
    returned = [
        name
        for name, parameter in parameters.items()
        if parameter.result and (values.get(name) or not parameter.optional)
    ]
    new = {name: x for name, x in zip(returned, made, strict=True) if name not in given}
    written = tuple(name for name in given if parameters[name].written)
    folding = () if written else _folding(recipe, given | new)

    def tensors(outlines: dict[str, Outline]) -> tuple[Tensor, ...]:
        return tuple(Tensor(name, *outline, name in folding) for name, outline in outlines.items())

    scalars = tuple((name, value) for name, value, _ in items if not parameters[name].is_tensor)
    is_ragged = "q_starts" in given
    return Launch(recipe, options, scalars, tensors(given), written, tensors(new), is_ragged)


def _each_reference_once(arrays: dict[str, Array], written: Collection[str]) -> list[Array]:
    """A jitted function cannot take a reference twice, so its other uses get its value."""
    operands, users = dict(arrays), dict[int, str]()
    for name in sorted(arrays, key=lambda name: name not in written):
        if isinstance(array := arrays[name], jax.Ref):
            first = users.setdefault(id(array), name)
            if first != name and name in written:
                raise ArgumentError(f"'{first}' and '{name}' are both written, but are one jax.Ref")
            operands[name] = array if first == name else array[...]
    return list(operands.values())


def _launch(
    recipe: Recipe,
    options: Any,
    arguments: dict[str, Any],
    shapes: dict[str, tuple[int, ...]],
    prepare: Callable[[Launch], None],
) -> list[Array]:
    """Gives the results in order. `shapes` has those that arrays are broadcast to."""
    parameters = {parameter.name: parameter for parameter in parse(recipe).parameters()}
    arrays, items = {}, list[Any]()
    for name, value in arguments.items():
        parameter = parameters.get(name)
        if parameter is None:
            value = None  # The check refuses its name.
        elif value is None:
            continue
        elif not parameter.is_tensor and not isinstance(value, bool):
            value = scalar(name, value, "a number", real=True)
        elif hasattr(value, "shape") and plain_number(value) is None:
            if parameter.written and not isinstance(value, jax.Ref):
                raise ArgumentError(
                    f"'{name}' is written by this call, but is read-only; pass a jax.Ref, "
                    "which jax.new_ref() makes of an array"
                )
            arrays[name] = _as_operand(name, value)
            value = _outline(name, arrays[name])
            value = value._replace(shape=shapes.get(name, value.shape))
        elif not isinstance(value, bool) and (value := plain_number(value)) is None:
            raise ArgumentError(f"'{name}' must be an array, not {type(arguments[name]).__name__}")
        items.append((name, repr(value) if isinstance(value, float) else value, type(value)))
    launch = _plan(recipe, options, tuple(items))
    prepare(launch)
    results = function_of(launch)(*_each_reference_once(arrays, launch.written))
    arrays.update(zip([tensor.name for tensor in launch.results], results, strict=True))
    return [arrays[name] for name, each in parameters.items() if each.result and name in arrays]


@functools.lru_cache(maxsize=256)
def _prepared_devices(_: Launch) -> set[Any]:
    return set()


def _preparing(direct: _Direct, arguments: dict[str, Any]) -> Callable[[Launch], None]:
    """Outside jax.jit, code is generated before XLA takes over, so that errors are Treadle's."""

    def prepare(launch: Launch) -> None:
        array = _plain_array(arguments)
        if array is None or array.device in _prepared_devices(launch):
            return
        if any(isinstance(value, np.ndarray) for value in arguments.values()):
            return  # Only JAX can move it to the device.
        if _rehearse(lambda: _call_directly(direct, array)) is not NotImplemented:
            _prepared_devices(launch).add(array.device)

    return prepare


def kernel(
    source: Recipe | _native.Kernel,
    options: tuple[Any, ...],
    positional: tuple[Any, ...],
    named: dict[str, Any],
    stream: Any,
    workspace: Any,
) -> list[Array]:
    """Stands in for the native call of a kernel. `source` is the kernel if it has no recipe."""
    recipe = source if isinstance(source, Recipe) else None
    native = parse(source) if isinstance(source, Recipe) else source
    names = [parameter.name for parameter in native.parameters()]
    arguments = dict(zip(names, positional, strict=False), **named)

    def direct(handle: int) -> Any:
        return native.call(positional, named, (handle, workspace, *options, recipe and recipe.text))

    if stream is None:
        given = {**arguments, "workspace": workspace}
        results = _unless_for_xla(direct, given, must=not recipe or options[2])
        if results is not NotImplemented:
            return results
    _hand_to_xla(stream, workspace)
    if not recipe:
        raise UnsupportedError(
            "a kernel from a bundle cannot be called under jax.jit or another of JAX's "
            "transformations, nor with a jax.Ref or a sharded array"
        )
    return _launch(recipe, options, arguments, {}, _preparing(direct, arguments))


def attention(arguments: dict[str, Any]) -> Any:
    """Stands in for the native attention call. It takes the arguments that were given."""
    given = {name: value for name, value in arguments.items() if value is not None or name in "qkv"}
    for name in "scale", "softcap":
        # What jax.jit would trace, such as 1 / jnp.sqrt(dim), works outside it too.
        if isinstance(x := given.get(name), jax.Array) and x.ndim == 0 and not _is_traced(x):
            given[name] = float(x)

    def direct(handle: int) -> Any:
        return session.attention((), {**given, "stream": handle})

    checks = _flag("check_values", given)
    if "stream" not in given:
        results = _unless_for_xla(direct, given, must=checks)
        if results is not NotImplemented:
            return results
    _hand_to_xla(given.get("stream"), given.get("workspace"))
    _native.check_options(given.get("backend"), given.get("target"))
    return_lse = _flag("return_lse", given)
    recipe, bound, shapes = _bind_attention(given)
    if return_lse:
        bound.setdefault("lse", True)
    options = given.get("backend"), given.get("target"), checks
    results = _launch(recipe, options, bound, shapes, _preparing(direct, given))
    return tuple(results) if return_lse else results[0]


def _flag(name: str, arguments: dict[str, Any]) -> bool:
    return bool(scalar(name, arguments.get(name, False), "True or False", real=False))


def _bind_attention(
    given: dict[str, Any],
) -> tuple[Recipe, dict[str, Any], dict[str, tuple[int, ...]]]:
    """The kernel for this call, its arguments, and the shapes that it takes its arrays in."""
    schedule = given.get("schedule", "")
    if not isinstance(schedule, str):
        raise ArgumentError(f"'schedule' must be a str, not {type(schedule).__name__}")
    traced = [name for name in _TABLES if _is_traced(given.get(name))]
    described: dict[str, Any] = dict.fromkeys(traced, 1)
    arrays = {}
    for name, value in given.items():
        if name in (*traced, *_OPTIONS, "return_lse", "schedule", "deterministic"):
            continue
        if name in (*_TABLES, "max_q_len", "causal", "batch_invariant", "out_dtype", "precision"):
            described[name] = value
        elif _is_array(value) or _is_foreign(value):
            arrays[name] = _as_operand(name, value)
            if name.endswith("_scale") and getattr(value, "weak_type", False):
                arrays[name] = value.astype(jnp.float32)  # It was a number before jax.jit.
            described[name] = _outline(name, arrays[name]).view(name)
        else:
            described[name] = value
    source, bound = session.describe_attention(described)

    shapes = {name: tuple(bound[name][0]) for name in arrays}
    for name, array in arrays.items():
        missing = len(shapes[name]) - array.ndim
        bound[name] = array[...].reshape((1,) * missing + array.shape) if missing else array
    text = source.text
    for name in traced:
        text = re.sub(rf"\b{name}: [if]32( = 1 / sqrt\(\d+\))?", f"{name}: {_TABLES[name]}", text)
        bound[name] = given[name] if name == "window" else given[name].astype(jnp.float32)
    recipe = Recipe.of(source)._replace(text=text, schedule=schedule)
    return recipe._replace(deterministic=_flag("deterministic", given)), bound, shapes
