"""Calls as PyTorch custom ops. It is imported when torch.compile or torch.export first meets one.

A call becomes `treadle::launch`, which writes into tensors that the graph allocates. The op names
its kernel by content, so that a cached graph means the same in another process.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from treadle import _native
from treadle._arrays import refuse_gradient
from treadle._dtypes import FRAMEWORK_NAMES, dtype_name
from treadle._errors import ArgumentError, UnsupportedError
from treadle._kernel import Recipe, parse
from treadle._session import session

#: Says which list of the op holds each argument, or holds the argument itself if it is constant.
Layout = tuple[tuple[str, str, Any], ...]

_ATTENTION_ARGUMENTS = tuple(_native.attention_arguments)


def _fixed(value: Any) -> Any:
    """With symbolic numbers made constants."""
    if isinstance(value, tuple):
        return tuple([_fixed(item) for item in value])
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result
def _evaluate(function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
    return function(*values)


def constant(function: Callable[..., Any], *values: Any) -> Any:
    return _evaluate(function, _fixed(values))


def _spell(*values: Any) -> str:
    return repr(values)


@functools.lru_cache(maxsize=256)
def _read(call: str) -> tuple[Recipe | None, tuple[Any, ...], Layout]:
    recipe, options, layout = ast.literal_eval(call)
    return recipe and Recipe(*recipe), options, layout


def _pack(recipe: Any, options: Any, arguments: dict[str, Any], written: Sequence[str]) -> Any:
    lists: dict[str, list[Any]] = {"reads": [], "writes": [], "integers": [], "reals": []}
    layout: list[tuple[str, str, Any]] = []
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            if value.requires_grad:
                refuse_gradient(name)
            place = "writes" if name in written else "reads"
            value = value if name in written else value.detach()
        elif value is None or isinstance(value, bool | str):
            layout.append((name, "constant", value))
            continue
        elif isinstance(value, int | torch.SymInt):
            place = "integers"
        else:
            place, value = "reals", guard_scalar(value)
        layout.append((name, place, len(lists[place])))
        lists[place].append(value)
    return constant(_spell, recipe, options, tuple(layout)), *lists.values()


def _unpack(layout: Layout, **lists: Sequence[Any]) -> dict[str, Any]:
    return {name: at if place == "constant" else lists[place][at] for name, place, at in layout}


@torch.library.custom_op("treadle::launch", mutates_args=("writes",))
def _launch(
    call: str, reads: list[Tensor], writes: list[Tensor], integers: list[int], reals: list[float]
) -> None:
    recipe, options, layout = _read(call)
    arguments = _unpack(layout, reads=reads, writes=writes, integers=integers, reals=reals)
    with torch.no_grad():
        if recipe is None:
            session.attention(*arguments.values())
        else:
            workspace = arguments.pop("workspace")
            parse(recipe).call((), arguments, (None, workspace, *options, None))


@torch.library.custom_op("treadle::allocate", mutates_args=())
def _allocate(
    result: str, call: str, tensors: list[Tensor], integers: list[int], reals: list[float]
) -> Tensor:
    return _empty_result(result, call, tensors, integers, reals)


def _hint(size: Any) -> int:
    return size.node.hint if isinstance(size, torch.SymInt) else size


@_allocate.register_fake
def _empty_result(
    result: str, call: str, tensors: list[Tensor], integers: list[int], reals: list[float]
) -> Tensor:
    recipe, _, layout = _read(call)

    def describe(grown: int | None) -> tuple[tuple[int, ...], str]:
        """With each symbolic size that is now `grown` made greater by 1."""
        views = []
        for tensor in tensors:
            shape = [
                _hint(n) + (not isinstance(n, int) and _hint(n) == grown) for n in tensor.shape
            ]
            dtype = dtype_name(tensor.dtype, result)
            views.append(_native.view_of_host_memory("", 0, dtype, shape, [0] * len(shape), True))
        arguments = _unpack(layout, reads=views, integers=[*map(_hint, integers)], reals=reals)
        return parse(recipe).describe_result(result, arguments)

    def symbolic(axis: int, size: int) -> Any:
        """An axis is an input's symbolic size if it grows with it. Comparing adds a guard."""
        alike = [n for x in tensors for n in x.shape if not isinstance(n, int) and _hint(n) == size]
        if not alike:
            return size
        try:
            follows = describe(size)[0][axis] == size + 1
        except ArgumentError:
            follows = False
        chosen = alike[0] if follows else size
        return chosen if all(n == chosen for n in alike) else size

    shape, dtype = describe(None)
    sizes = [symbolic(axis, size) for axis, size in enumerate(shape)]
    return tensors[0].new_empty(sizes, dtype=getattr(torch, FRAMEWORK_NAMES[dtype]))


def _refuse_stream(stream: Any) -> None:
    if stream is not None:
        raise UnsupportedError("'stream' cannot be given under torch.compile")


def attention(*values: Any) -> Any:
    """Stands in for the native attention call."""
    arguments = dict(zip(_ATTENTION_ARGUMENTS, values, strict=True))
    _refuse_stream(arguments["stream"])
    q, v, named = arguments["q"], arguments["v"], arguments["out_dtype"]
    if arguments["out"] is None:
        wide = [x.dtype for x in (q, v) if x.dtype.itemsize == 2] + [torch.bfloat16]
        dtype = getattr(torch, FRAMEWORK_NAMES[named]) if named else wide[0]
        arguments["out"] = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    if arguments["lse"] is None and arguments["return_lse"]:
        arguments["lse"] = q.new_empty(q.shape[:-1], dtype=torch.float32)
    _launch(*_pack(None, (), arguments, ("out", "lse", "workspace")))
    return (arguments["out"], arguments["lse"]) if arguments["return_lse"] else arguments["out"]


def _parameters(*recipe: Any) -> tuple[tuple[str, bool, bool, bool], ...]:
    parameters = parse(Recipe(*recipe)).parameters()
    return tuple((each.name, each.written, each.result, each.optional) for each in parameters)


def kernel(
    recipe: Recipe | None,
    options: tuple[Any, ...],
    positional: tuple[Any, ...],
    named: dict[str, Any],
    stream: Any,
    workspace: Tensor | None,
) -> list[Tensor]:
    """Stands in for the native call of a kernel."""
    _refuse_stream(stream)
    if recipe is None:
        raise UnsupportedError("a kernel from a bundle cannot be called under torch.compile")
    fields = tuple(recipe)
    parameters = constant(_parameters, *fields)
    arguments = dict(**{parameters[n][0]: value for n, value in enumerate(positional)}, **named)
    wanted = []
    for name, _, is_result, optional in parameters:
        given = isinstance(arguments.get(name), Tensor)
        if is_result and (given or arguments.pop(name, None) or not optional):
            wanted.append(name)
    call, tensors, _, integers, reals = _pack(fields, options, arguments, ())
    for name in wanted:
        if name not in arguments:
            arguments[name] = _allocate(name, call, tensors, integers, reals)
    written = ["workspace", *[name for name, written, _, _ in parameters if written]]
    _launch(*_pack(fields, options, {**arguments, "workspace": workspace}, written))
    return [arguments[name] for name in wanted]
