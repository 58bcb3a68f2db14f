"""The calls that the native module declines, for PyTorch's autograd, tracers and wrappers."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _native
from treadle._arrays import needs_gradient
from treadle._errors import ArgumentError, Error, UnsupportedError
from treadle._recipe import Recipe, parse
from treadle._torch import autocast, check_memory
from treadle._torch_autograd import differentiable
from treadle._torch_constants import constant
from treadle._torch_launch import (
    allocate,
    attention_result,
    bind_attention,
    bundled,
    launch,
    native_kernel,
    outline,
    pack,
    with_whole_batch,
)
from treadle._tracers import compiling, tracing


def _is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _lacks_memory(tensor: Tensor) -> bool:
    return tensor.untyped_storage().device.type == "meta"


def _refuse_mixed_memory(tensors: dict[str, Tensor]) -> None:
    """Fake and meta tensors give shapes. With a real one, a result would be left unwritten."""
    lacking = [name for name, x in tensors.items() if _lacks_memory(x)]
    real = [name for name in tensors if name not in lacking]
    if lacking and real:
        raise ArgumentError(
            f"'{lacking[0]}' is a fake or meta tensor, which has no memory, but '{real[0]}' is a "
            "real one; pass only one kind"
        )


def _unwrapping(arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
    """Makes a call outside torch.compile, and names the tensor that stands in its way."""
    if tracing():
        return call()
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    for name, x in tensors.items():
        if x.is_nested or x.layout != torch.strided:
            check_memory(name, x)
    _refuse_mixed_memory(tensors)
    wrappers = [
        (name, x)
        for name, x in tensors.items()
        if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not _is_dtensor(x)
    ]
    try:
        return call()
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, Error) or not wrappers:
            raise
        name, x = wrappers[0]
        raise ArgumentError(
            f"'{name}' is a {type(x).__name__}, which PyTorch cannot unwrap for Treadle; "
            "pass a plain tensor"
        ) from error


def _launcher(options: Any, written: Sequence[str]) -> Callable[[Any, dict[str, Any]], None]:
    return lambda origin, arguments: launch(*pack(origin, options, arguments, written))


def _shape_of(value: Any) -> Any:
    """A meta tensor like this one. For a DTensor it has the whole shape."""
    if not isinstance(value, Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def _refuse_stream(stream: Any) -> None:
    if stream is not None:
        raise UnsupportedError(
            "'stream' cannot be given under torch.compile or another tracer, nor with a tensor "
            "that wraps another; make it the current stream instead"
        )


def attention(arguments: dict[str, Any]) -> Any:
    """Stands in for the native attention call. It takes the arguments that were given."""
    _refuse_stream(arguments.get("stream"))
    if compiling():
        return _attention(arguments)
    return _unwrapping(arguments, lambda: _attention(arguments))


def _check_attention(arguments: dict[str, Any]) -> None:
    """Refuses shapes and dtypes that real tensors could not have."""
    recipe, bound = bind_attention(arguments)
    views = {name: outline(name, x) for name, x in with_whole_batch(bound).items()}
    parse(recipe).describe_result("out", views)


def _needing_gradients(arguments: dict[str, Any], written: Sequence[str]) -> list[str]:
    """Their names. It refuses what autograd could not follow."""
    names = [name for name, x in arguments.items() if needs_gradient(x)]
    for name, x in arguments.items() if names else ():
        if name in written and isinstance(x, Tensor):
            raise ArgumentError(
                f"'{names[0]}' needs a gradient, so the call cannot write '{name}' in place: "
                "let it make its results, or call it under torch.no_grad()"
            )
        if _is_dtensor(x):
            raise UnsupportedError(
                f"'{names[0]}' needs a gradient, which a call on DTensors does not give: "
                "call it on to_local() of each, or under torch.no_grad()"
            )
    return names


def _attention(arguments: dict[str, Any]) -> Any:
    for name in "qkv":
        if not isinstance(arguments[name], Tensor):
            raise ArgumentError(f"'{name}' must be a tensor, not {type(arguments[name]).__name__}")
    q, k, v = autocast(arguments["q"], arguments["k"], arguments["v"])
    arguments = {**arguments, "q": q, "k": k, "v": v}
    if not tracing() and _lacks_memory(q):
        _check_attention(arguments)
    return_lse, written = arguments.get("return_lse"), ("out", "lse", "workspace")
    if needy := _needing_gradients(arguments, written):
        out, lse = differentiable(None, (), arguments, needy)
        return (out, lse) if return_lse else out
    is_sharded = any(_is_dtensor(value) for value in arguments.values())
    like, new = _shape_of(q) if is_sharded else q, {}
    if arguments.get("out") is None:
        new["out"] = attention_result(arguments, "out", like)
    if return_lse and arguments.get("lse") is None:
        new["lse"] = attention_result(arguments, "lse", like)
    arguments.update(new)
    run = _launcher((), written)
    if is_sharded:
        from treadle import _dtensor

        arguments.update(_dtensor.attention(arguments, written, [*new], run))
    else:
        run(None, arguments)
    return (arguments["out"], arguments["lse"]) if return_lse else arguments["out"]


def _name(origin: Any) -> str:
    return native_kernel(origin).name


def _parameters(origin: Any) -> tuple[tuple[str, bool, bool, bool], ...]:
    parameters = native_kernel(origin).parameters()
    return tuple((each.name, each.written, each.result, each.optional) for each in parameters)


def _cast_by_autocast(origin: Any) -> tuple[str, ...]:
    return tuple(x.name for x in native_kernel(origin).parameters() if x.is_cast_by_autocast)


def kernel(
    source: Recipe | _native.Kernel,
    options: tuple[Any, ...],
    positional: tuple[Any, ...],
    named: dict[str, Any],
    stream: Any,
    workspace: Tensor | None,
) -> list[Tensor]:
    """Stands in for the native call of a kernel. `source` is the kernel if it has no recipe."""
    _refuse_stream(stream)
    if isinstance(source, Recipe):
        origin: Any = tuple(source)
    elif tracing():
        raise UnsupportedError(
            "a kernel from a bundle cannot be called under torch.compile or another tracer"
        )
    else:
        origin = id(source)
        bundled[origin] = source
    parameters = constant(_parameters, origin)
    arguments = dict(**{parameters[n][0]: value for n, value in enumerate(positional)}, **named)
    heads = [x for x in constant(_cast_by_autocast, origin) if isinstance(arguments.get(x), Tensor)]
    arguments.update(zip(heads, autocast(*[arguments[x] for x in heads]), strict=True))
    call = functools.partial(_kernel, origin, options, parameters, arguments, workspace)
    return call() if compiling() else _unwrapping({**arguments, "workspace": workspace}, call)


def _kernel(
    origin: Any,
    options: tuple[Any, ...],
    parameters: tuple[tuple[str, bool, bool, bool], ...],
    arguments: dict[str, Any],
    workspace: Tensor | None,
) -> list[Tensor]:
    wanted = []
    for name, _, is_result, optional in parameters:
        given = isinstance(arguments.get(name), Tensor)
        if is_result and (given or arguments.pop(name, None) or not optional):
            wanted.append(name)
    written = ["workspace", *[name for name, written, _, _ in parameters if written]]
    if needy := _needing_gradients({**arguments, "workspace": workspace}, written):
        if isinstance(origin, int):
            raise UnsupportedError(
                f"'{needy[0]}' needs a gradient, but autograd cannot derive a kernel from a "
                "bundle: call it under torch.no_grad(), or compile its spec"
            )
        names = [name for name, _, is_result, _ in parameters if is_result]
        results = differentiable(origin, options, arguments, needy)
        return [x for n, x in enumerate(results) if names[n] in wanted]
    is_sharded = any(_is_dtensor(value) for value in arguments.values())
    shapes = {name: _shape_of(x) for name, x in arguments.items()} if is_sharded else arguments
    call, tensors, _, integers, reals = pack(origin, options, shapes, ())
    new = [name for name in wanted if name not in arguments]
    arguments = {**arguments, "workspace": workspace}
    for name in new:
        arguments[name] = allocate(name, call, tensors, integers, reals)
    run = _launcher(options, written)
    if is_sharded:
        from treadle import _dtensor

        name = constant(_name, origin)
        arguments.update(_dtensor.kernel(origin, name, arguments, written, new, run))
    else:
        run(origin, arguments)
    return [arguments[name] for name in wanted]
