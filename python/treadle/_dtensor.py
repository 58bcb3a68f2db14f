"""Calls on DTensors. Each rank computes its own requests and heads.

What is sharded in another way, or cannot be split that way, is gathered first. The plan depends
only on shapes and placements, so that all ranks make the same collective calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor, Replicate, Shard

from treadle import _shard_spec
from treadle._errors import ArgumentError
from treadle._recipe import Recipe
from treadle._shard_spec import FIRST_REQUEST, REQUEST, Axis
from treadle._tracers import compiling, remembered

Arguments = dict[str, Any]
_axes_of, _for_shard = remembered(_shard_spec.axes_of), remembered(_shard_spec.for_shard)
_NEVER_BROADCAST = "alibi_slopes", "sinks", "q_positions", "kv_positions"
_HEADS_OF_TABLES = (
    *((name, "q.head") for name in ("alibi_slopes", "sinks", "q_scale", "out_scale")),
    *((name, "k.head") for name in ("k_scale", "v_scale")),
)


class _Split(NamedTuple):
    """The part of some requests or heads that this rank computes."""

    start: int
    stop: int
    #: The mesh axes over which `Shard` gives just that part. Empty if none does.
    mesh_axes: tuple[int, ...]


def _parts(count: int, mesh: Any, mesh_axes: Sequence[int], own: bool) -> list[tuple[int, int]]:
    """The start and stop that `Shard` gives to this rank, or to each."""
    parts = [(0, count)]
    for axis in mesh_axes:
        ranks = [mesh.get_local_rank(axis)] if own else range(mesh.size(axis))
        steps = [(start, stop, -((start - stop) // mesh.size(axis))) for start, stop in parts]
        parts = [
            (min(start + rank * step, stop), min(start + (rank + 1) * step, stop))
            for start, stop, step in steps
            for rank in ranks
        ]
    return parts


def _is_sharded(x: Any, mesh_axis: int, position: int) -> bool:
    return isinstance(x, DTensor) and x.placements[mesh_axis] == Shard(position)


class _Plan:
    """Which axes of a call's arguments are split over the mesh."""

    def __init__(
        self, axes: Sequence[Axis], arguments: Arguments, written: Sequence[str], reads_head: bool
    ) -> None:
        self.arguments = arguments
        shared = [(name, x) for name, x in arguments.items() if isinstance(x, DTensor)]
        self.first, self.mesh = shared[0][0], shared[0][1].device_mesh
        for name, x in shared:
            if x.device_mesh != self.mesh:
                raise ArgumentError(f"'{name}' and '{self.first}' are on different meshes")
        self.axes = self._fitting(axes, written, reads_head)
        self.splits: dict[tuple[str, int], _Split] = {}
        for extent, mesh_axes in self._wanted().items():
            if extent[0] == "q.head":
                self._split_attention_heads(extent[1], mesh_axes)
            # A spec cannot have no heads.
            elif extent[0] == REQUEST or all(
                start < stop for start, stop in _parts(extent[1], self.mesh, mesh_axes, own=False)
            ):
                self._split(extent, mesh_axes)

    def extent(self, axis: Axis) -> tuple[str, int]:
        """Axes with one coordinate and one size are split alike."""
        return axis.coordinate, self.arguments[axis.argument].shape[axis.position]

    def _count(self, axes: Sequence[Axis], coordinate: str) -> list[int]:
        heads = [axis for axis in axes if axis.kind == "heads" and axis.coordinate == coordinate]
        return [self.extent(axis)[1] for axis in heads]

    def _fitting(
        self, axes: Sequence[Axis], written: Sequence[str], reads_head: bool
    ) -> list[Axis]:
        axes = [
            axis
            for axis in axes
            if isinstance(self.arguments.get(axis.argument), Tensor)
            and axis.position < self.arguments[axis.argument].ndim
        ]
        counts = self._count(axes, "head")
        if reads_head and any(count != counts[0] for count in counts):
            axes = [axis for axis in axes if axis.coordinate != "head"]
        fitting = []
        for axis in axes:
            counts, size = self._count(axes, axis.coordinate), self.extent(axis)[1]
            if counts and (size == counts[0] or (axis.kind, axis.coordinate) == ("heads", "head")):
                fitting += [] if axis.kind == "whole" else [axis]
            elif counts and axis.kind != "indexed":
                raise ArgumentError(
                    f"axis {axis.position} of '{axis.argument}' must have the size {counts[0]}, "
                    f"that of the whole DTensors, but has {size}"
                )
        # Ranks with different requests would write different things to their copies of a cache.
        by_request = [axis.argument for axis in fitting if axis.coordinate == REQUEST]
        if any(name not in by_request for name in written):
            return [axis for axis in fitting if axis.coordinate != REQUEST]
        return fitting

    def _wanted(self) -> dict[tuple[str, int], list[int]]:
        """The first tensor of heads that a mesh axis splits decides between requests and heads."""
        wanted: dict[tuple[str, int], list[int]] = {}
        for mesh_axis in range(self.mesh.ndim):
            extents = [
                self.extent(axis)
                for axis in self.axes
                if axis.kind == "heads"
                and _is_sharded(self.arguments[axis.argument], mesh_axis, axis.position)
            ]
            if extents and extents[0][0] == "k.head":
                extents = [("q.head", self._count(self.axes, "q.head")[0])]
            for extent in extents:
                if extent[0] == extents[0][0] and mesh_axis not in wanted.setdefault(extent, []):
                    wanted[extent].append(mesh_axis)
        return wanted

    def _split(self, extent: tuple[str, int], mesh_axes: Sequence[int]) -> _Split:
        start, stop = _parts(extent[1], self.mesh, mesh_axes, own=True)[0]
        self.splits[extent] = _Split(start, stop, tuple(mesh_axes))
        return self.splits[extent]

    def _split_attention_heads(self, heads: int, mesh_axes: Sequence[int]) -> None:
        """Each rank must have whole groups of query heads, or a part of just one."""
        kv_heads = self._count(self.axes, "k.head")[0]
        if kv_heads == 0 or heads % kv_heads:
            return
        group, parts = heads // kv_heads, _parts(heads, self.mesh, mesh_axes, own=False)
        if not all(
            start < stop
            and (start % group == stop % group == 0 or start // group == (stop - 1) // group)
            for start, stop in parts
        ):
            return
        own = self._split(("q.head", heads), mesh_axes)
        needed = [(start // group, -(-stop // group)) for start, stop in parts]
        is_shard = needed == _parts(kv_heads, self.mesh, mesh_axes, own=False)
        self.splits["k.head", kv_heads] = _Split(
            own.start // group, -(-own.stop // group), own.mesh_axes if is_shard else ()
        )

    def cuts(self, name: str) -> list[tuple[Axis, _Split]]:
        axes = [axis for axis in self.axes if axis.argument == name]
        return [(x, self.splits[self.extent(x)]) for x in axes if self.extent(x) in self.splits]

    def _placements(self, cuts: Sequence[tuple[Axis, _Split]]) -> tuple[Any, ...]:
        positions = {at: axis.position for axis, split in cuts for at in split.mesh_axes}
        return tuple(
            Shard(positions[at]) if at in positions else Replicate() for at in range(self.mesh.ndim)
        )

    def local(self, name: str) -> Tensor:
        """This rank's part of an argument. What the rank holds already is viewed, not copied."""
        x, cuts = self.arguments[name], self.cuts(name)
        held = [
            any(_is_sharded(x, at, axis.position) for at in split.mesh_axes) for axis, split in cuts
        ]
        if isinstance(x, DTensor):
            placements = self._placements([cut for n, cut in enumerate(cuts) if held[n]])
            x = x if x.placements == placements else x.redistribute(placements=placements)
            x = x.to_local()
        for n, (axis, split) in enumerate(cuts):
            x = x if held[n] else x.narrow(axis.position, split.start, split.stop - split.start)
        return x

    def empty(self, name: str, like: Tensor) -> Tensor:
        """This rank's part of a result."""
        shape = list(self.arguments[name].shape)
        for axis, split in self.cuts(name):
            shape[axis.position] = split.stop - split.start
        return like.new_empty(shape, dtype=self.arguments[name].dtype)

    def whole(self, name: str, local: Tensor) -> DTensor:
        x, placements = self.arguments[name], self._placements(self.cuts(name))
        return DTensor.from_local(local, self.mesh, placements, shape=x.shape, stride=x.stride())

    def write_back(self, name: str, local: Tensor) -> None:
        x = self.arguments[name]
        if not isinstance(x, DTensor):
            x.copy_(self.whole(name, local).full_tensor())
        elif x.placements != self._placements(self.cuts(name)):
            placements = [Replicate() if each.is_partial() else each for each in x.placements]
            own = x.to_local().copy_(
                self.whole(name, local).redistribute(None, placements).to_local()
            )
            for at, placement in enumerate(x.placements):
                if placement.is_partial("sum") and self.mesh.get_local_rank(at) > 0:
                    own.zero_()  # The first rank holds the whole sum.
        if not compiling():
            increment_version(x)


def _run(
    plan: _Plan, written: Sequence[str], new: Sequence[str], launch: Callable[[Arguments], None]
) -> Arguments:
    local = dict(plan.arguments)
    for name, x in plan.arguments.items():
        if name == "workspace":  # Each rank has its own.
            local[name] = x.to_local() if isinstance(x, DTensor) else x
        elif isinstance(x, Tensor) and name not in new:
            local[name] = plan.local(name)
    for name in new:
        local[name] = plan.empty(name, like=local[plan.first])
    launch(local)
    for name in written:
        if name not in new:
            plan.write_back(name, local[name])
    return {name: plan.whole(name, local[name]) for name in new}


def _given(names: Sequence[str], arguments: Arguments) -> list[str]:
    return [x for x in names if x != "workspace" and isinstance(arguments.get(x), Tensor)]


def attention(
    arguments: Arguments,
    written: Sequence[str],
    new: Sequence[str],
    launch: Callable[[Any, Arguments], None],
) -> Arguments:
    """Makes a call of `treadle.attention`, and gives the `new` results as DTensors.

    Until then those are meta tensors of the whole shape. `launch` takes plain tensors.
    """
    queries = "dense" if arguments.get("q_starts") is None else "ragged"
    keys = "dense" if arguments.get("kv_starts") is None else "ragged"
    keys = keys if arguments.get("page_table") is None else "paged"
    if isinstance(indices := arguments.get("indices"), Tensor):
        queries, keys = "ragged" if arguments["q"].ndim == 3 else queries, "indexed"
    axes = _shard_spec.attention_axes(queries, keys, parts=_shard_spec.PARTS_OF_CACHE)
    if isinstance(indices, Tensor) and indices.ndim == 3:
        axes.append(Axis("indices", 0, REQUEST, "declared"))
    elif isinstance(indices, Tensor):  # `[tokens, k]` has no axis of requests to split.
        axes = [axis for axis in axes if axis.coordinate != REQUEST]
    from_the_end = [(name, 1, coordinate) for name, coordinate in _HEADS_OF_TABLES]
    from_the_end.append(("bias", 3, "q.head"))
    if "ragged" not in (queries, keys):
        from_the_end += [("bias", 4, REQUEST), ("alibi_slopes", 2, REQUEST)]
        from_the_end += [("q_positions", 2, REQUEST), ("kv_positions", 2, REQUEST)]
    for name, place, coordinate in from_the_end:
        x = arguments.get(name)
        if isinstance(x, Tensor) and x.ndim >= place:
            broadcasts = x.shape[-place] == 1 and name not in _NEVER_BROADCAST
            axes += [] if broadcasts else [Axis(name, x.ndim - place, coordinate, "declared")]
    written = _given(written, arguments)
    plan = _Plan(axes, arguments, written, reads_head=False)
    return _run(plan, written, new, functools.partial(launch, None))


def kernel(
    origin: Any,
    name: str,
    arguments: Arguments,
    written: Sequence[str],
    new: Sequence[str],
    launch: Callable[[Any, Arguments], None],
) -> Arguments:
    """Like `attention`, for the kernel of this name. One with no text is run whole by each rank."""
    recipe = None if isinstance(origin, int) else Recipe(*origin)
    fields, reads_head = ((), False) if recipe is None else _axes_of(recipe.text, name)
    written = _given(written, arguments)
    plan = _Plan([Axis(*each) for each in fields], arguments, written, reads_head)
    if recipe is None or not plan.splits:
        return _run(plan, written, new, functools.partial(launch, origin))

    cut, first_heads, first_request = [], [], {}
    for argument in arguments:
        for axis, split in plan.cuts(argument):
            lost = plan.extent(axis)[1] - (split.stop - split.start)
            cut.append((*axis[:3], 0 if axis.coordinate == REQUEST else lost))
    for (coordinate, _), split in plan.splits.items():
        if coordinate == REQUEST:
            first_request[FIRST_REQUEST] = split.start
        else:
            first_heads.append((coordinate, split.start))
    text = _for_shard(recipe.text, name, tuple(cut), tuple(first_heads))
    return _run(plan, written, new, lambda x: launch((text, *origin[1:]), {**x, **first_request}))
