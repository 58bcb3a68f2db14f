"""Calls as PyTorch custom ops, for its tracers and for tensors that wrap others.

A call becomes `treadle::launch`, which writes into tensors that the graph allocates. The op names
its kernel by content, so that a cached graph means the same in another process.
"""

import ast
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from treadle import _native, _torch_views
from treadle._arrays import scalar
from treadle._dtypes import FRAMEWORK_NAMES, dtype_name
from treadle._errors import ArgumentError
from treadle._recipe import Recipe, parse
from treadle._session import session
from treadle._torch import refuse_tangent
from treadle._torch_constants import constant

#: Says which list of the op holds each argument, or holds the argument itself if it is constant.
Layout = tuple[tuple[str, str, Any], ...]

_PACKABLE = (Tensor, type(None), str, int, float, torch.SymInt, torch.SymFloat)
#: Kernels from bundles have no recipe. An op names one by its id, which no graph may keep.
bundled = weakref.WeakValueDictionary[int, _native.Kernel]()


def _spell(*values: Any) -> str:
    # What PyTorch has cached for this op holds another version's way to decompose it.
    return f"{values!r}  # Treadle {_native.version()}"


@functools.lru_cache(maxsize=256)
def read(call: str) -> tuple[Any, tuple[Any, ...], Layout]:
    """The kernel's origin, its options and its layout. The origin of `attention` is None."""
    return ast.literal_eval(call)


def native_kernel(origin: tuple[Any, ...] | int) -> _native.Kernel:
    return bundled[origin] if isinstance(origin, int) else parse(Recipe(*origin))


def pack(
    origin: Any,
    options: Any,
    arguments: dict[str, Any],
    written: Sequence[str],
    attached: bool = False,
) -> Any:
    """The arguments of an op. Its tensors are hidden from autograd unless `attached`."""
    lists: dict[str, list[Any]] = {"reads": [], "writes": [], "integers": [], "reals": []}
    layout: list[tuple[str, str, Any]] = []
    for name, value in arguments.items():
        if not isinstance(value, _PACKABLE) and hasattr(value, "__dlpack__"):
            value = torch.as_tensor(value)  # torch.compile takes a NumPy scalar for an array.
        elif not isinstance(value, _PACKABLE):
            value = scalar(name, value, "a tensor or a number", real=True)
        if isinstance(value, Tensor):
            refuse_tangent(name, value)
            if value.requires_grad and name not in written and not attached:
                value = value.detach()
            place = "writes" if name in written else "reads"
        elif value is None or isinstance(value, bool | str):
            layout.append((name, "constant", value))
            continue
        elif isinstance(value, int | torch.SymInt):
            place = "integers"
        else:
            place, value = "reals", guard_scalar(value)
        layout.append((name, place, len(lists[place])))
        lists[place].append(value)
    return constant(_spell, origin, options, tuple(layout)), *lists.values()


def unpack(layout: Layout, **lists: Sequence[Any]) -> dict[str, Any]:
    return {name: at if place == "constant" else lists[place][at] for name, place, at in layout}


def unwrapped(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A subclass that the dispatcher lets through stands for its own memory."""
    return [x if type(x) is Tensor else x.as_subclass(Tensor) for x in tensors]


@torch.library.custom_op("treadle::launch_into", mutates_args=("bases",))
def _launch_into(
    call: str,
    reads: list[Tensor],
    integers: list[int],
    reals: list[float],
    bases: list[Tensor],
    views: str,
    sizes: list[int],
) -> None:
    origin, options, layout = read(call)
    with torch.no_grad():
        reads, writes = unwrapped(reads), _torch_views.rebuild(unwrapped(bases), views, sizes)
        arguments = unpack(layout, reads=reads, writes=writes, integers=integers, reals=reals)
        if origin is None:
            results = session.attention((), arguments)
        else:
            spec = None if isinstance(origin, int) else origin[0]
            keywords = None, arguments.pop("workspace"), *options, spec
            results = native_kernel(origin).call((), arguments, keywords)
    if results is NotImplemented:
        raise ArgumentError("PyTorch did not unwrap the tensors of this call; pass plain ones")


torch.library.define(
    "treadle::launch",
    "(str call, Tensor[] reads, Tensor(a!)[] writes, SymInt[] integers, float[] reals) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
launch = torch.ops.treadle.launch.default


@torch.library.impl("treadle::launch", "CompositeImplicitAutograd")
def _decompose_launch(
    call: str, reads: list[Tensor], writes: list[Tensor], integers: list[int], reals: list[float]
) -> None:
    _launch_into(call, reads, integers, reals, *_torch_views.take_apart(writes))


@torch.library.custom_op("treadle::allocate", mutates_args=())
def allocate(
    result: str, call: str, tensors: list[Tensor], integers: list[int], reals: list[float]
) -> Tensor:
    return empty_result(result, call, tensors, integers, reals)


def hint(size: Any) -> int:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def view_of_nothing(name: str, shape: list[int], dtype: torch.dtype) -> _native.View:
    strides = [0] * len(shape)
    return _native.view_of_host_memory(name, 0, dtype_name(dtype, name), shape, strides, True)


@allocate.register_fake
def empty_result(
    result: str, call: str, tensors: list[Tensor], integers: list[int], reals: list[float]
) -> Tensor:
    origin, _, layout = read(call)

    def describe(grown: int | None) -> tuple[tuple[int, ...], str]:
        """With each symbolic size that is now `grown` made greater by 1."""
        views = []
        for tensor in tensors:
            shape = [hint(n) + (not isinstance(n, int) and hint(n) == grown) for n in tensor.shape]
            views.append(view_of_nothing(result, shape, tensor.dtype))
        arguments = unpack(layout, reads=views, integers=[*map(hint, integers)], reals=reals)
        return native_kernel(origin).describe_result(result, arguments)

    def symbolic(axis: int, size: int) -> Any:
        """An axis is an input's symbolic size if it grows with it. Comparing adds a guard."""
        alike = [n for x in tensors for n in x.shape if not isinstance(n, int) and hint(n) == size]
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
    like = max(tensors, key=Tensor.dim)  # An integer may come as a tensor on another device.
    return like.new_empty(sizes, dtype=getattr(torch, FRAMEWORK_NAMES[dtype]))


def outline(name: str, x: Any) -> Any:
    """A tensor's shape and dtype as they are now, or a number's value."""
    return (
        view_of_nothing(name, [*map(hint, x.shape)], x.dtype) if isinstance(x, Tensor) else hint(x)
    )


def bind_attention(arguments: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """The kernel of a call of `attention`, and its arguments. It reads no tensor."""
    integers = [name for name in ("window", "max_q_len") if arguments.get(name) is not None]
    integers += [name for name, x in arguments.items() if isinstance(x, torch.SymInt)]
    given = {name: outline(name, x) for name, x in arguments.items() if name != "workspace"}
    given |= {name: 1 for name in integers if not isinstance(arguments[name], int)}  # Any will do.
    for name in "scale", "softcap":
        if isinstance(x := arguments.get(name), Tensor):
            given[name] = scalar(name, x, "a number", real=True)
    source, bound = session.describe_attention(given)
    for name, value in bound.items():
        if isinstance(value, tuple):
            x = arguments[name]
            missing = len(value[0]) - x.ndim
            bound[name] = x[(None,) * missing] if missing else x
        elif name in integers and not isinstance(arguments[name], int):
            bound[name] = arguments[name]
    return Recipe.of(source), bound


def with_whole_batch(bound: dict[str, Any]) -> dict[str, Any]:
    """The kernel of `attention` takes a bias for each request."""
    if "bias" not in bound or bound["bias"].shape[0] != 1:
        return bound
    batch = bound["q"].shape[0]
    if "q_starts" in bound:
        batch = bound["q_lens"].shape[0] if "q_lens" in bound else bound["q_starts"].shape[0] - 1
    return {**bound, "bias": bound["bias"].expand(batch, -1, -1, -1)}


def attention_result(arguments: dict[str, Any], name: str, like: Tensor) -> Tensor:
    """A new `out` or `lse` for a call of `attention`."""
    q, v, named = arguments["q"], arguments["v"], arguments.get("out_dtype")
    if name == "lse":
        return like.new_empty(q.shape[:-1], dtype=torch.float32)
    wide = [x.dtype for x in (q, v) if x.dtype.itemsize == 2] + [torch.bfloat16]
    dtype = getattr(torch, FRAMEWORK_NAMES[named]) if named else wide[0]
    dim = v.shape[-1] * (2 if v.dtype == torch.uint8 else 1)  # A byte holds two int4.
    return like.new_empty((*q.shape[:-1], dim), dtype=dtype)
