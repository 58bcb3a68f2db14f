"""Rewrites a spec for a shard of its requests and heads.

A tensor that is read only at its own request or head is cut down with them. Everywhere else the
coordinate gets the shard's start added, so that the spec means what it did for the whole.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

REQUEST = "request"
#: The parameter that a rewritten spec may gain. Batch sizes stay out of the text.
FIRST_REQUEST = "first_request_of_shard"
#: With a storage kind, these parameters of attention lie as K does.
PARTS_OF_CACHE = "k_steps", "v_steps", "k_rest"

_COMMENT = re.compile(r"#[^\r\n]*")
_PARAMETER = re.compile(
    r"(\w+)\s*:\s*(?:(dense|ragged|paged|indexed)\b\s*(?:\([^\[]*\))?\s*)?\w+\s*\["
)
_COORDINATE = re.compile(r"\b(?:([qk])\s*\.\s*head|request|head)\b(?!\s*=(?!=))")
_HEAD_AXES = {"dense": 2, "paged": 2, "indexed": 2, "ragged": 1}

Span = tuple[int, int]


class Axis(NamedTuple):
    """An axis of an argument that runs over requests or heads."""

    argument: str
    position: int
    #: "request", "q.head", "k.head", or a transform's "head".
    coordinate: str
    #: "heads" for a tensor of heads. A table is "indexed" if only the coordinate reads this axis,
    #: "declared" if the axis must also be as long as the batch, and "whole" if only that holds.
    kind: str


class _Parameter(NamedTuple):
    storage: str | None
    axes: list[Span]
    #: The indices of each use. A use by name alone has none.
    uses: list[list[Span]]


def _items(text: str, start: int) -> list[Span]:
    """The items of the list whose opening bracket ends at `start`."""
    items, depth = [], 0
    for at in range(start, len(text)):
        depth += (text[at] in "([") - (text[at] in ")]")
        if depth < 0 or (depth == 0 and text[at] == ","):
            items += [(start, at)] if text[start:at].strip() else []
            start = at + 1
        if depth < 0:
            break
    return items


class KernelText:
    """The parts of one kernel in the text of a spec that the compiler has accepted."""

    def __init__(self, source: str | bytes, name: str) -> None:
        self.source = source if isinstance(source, str) else source.decode()
        text = self.text = _COMMENT.sub(lambda comment: " " * len(comment[0]), self.source)
        (found,) = re.finditer(rf"\b(attention|transform)\s+{name}\s*[<(]", text)
        self.is_attention = found[1] == "attention"
        opening = text.index("{", found.start())
        self.body = opening, text.index("}", opening)
        self.first_parameter = text.rindex("(", 0, text.index(":", found.start())) + 1
        self.parameters = {
            each[1]: _Parameter(
                each[2] or ("dense" if self.is_attention and each[1] in ("q", "k", "v") else None),
                _items(text, each.end()),
                self._uses(each[1]),
            )
            for each in _PARAMETER.finditer(text, self.first_parameter, opening)
        }
        # Names that hide a coordinate, and functions that read one, leave its uses in doubt.
        own, others = text[found.start() : self.body[1]], text[: found.start()]
        hidden = {a or b for a, b in re.findall(r"\blet\s+(\w+)|(\w+)\s*:", own)}
        hidden |= set(re.findall(r"\w+", text[found.end() - 1 : self.first_parameter]))
        lets = set(re.findall(r"\blet\s+(\w+)\s*(?:\.\s*head\s*)?=", own))
        owners = set(re.findall(r"(\w+|\))\s*\.\s*head\b", own))
        self.doubtful = {REQUEST} & hidden
        if self.is_attention:
            in_doubt = lets & {"q", "k"} or owners - {"q", "k"} or re.search(r"\.\s*head\b", others)
        else:
            in_doubt = hidden & {"head"}
        self.doubtful |= {"q.head", "k.head", "head"} if in_doubt else set()
        for rebound in lets & set(self.parameters):
            self.parameters[rebound].uses.append([])

    def _uses(self, name: str) -> list[list[Span]]:
        uses = re.compile(rf"(?<![\w.]){name}\b\s*(\[)?").finditer(self.text, *self.body)
        return [_items(self.text, use.end()) if use[1] else [] for use in uses]

    def word(self, span: Span) -> str:
        return "".join(self.text[span[0] : span[1]].split())

    def edited(self, edits: dict[Span, str]) -> str:
        text = self.source
        for (start, end), replacement in sorted(edits.items(), reverse=True):
            text = text[:start] + replacement + text[end:]
        return text

    def coordinates(self) -> list[tuple[Span, str]]:
        found = _COORDINATE.finditer(self.text, *self.body)
        return [(each.span(), f"{each[1]}.head" if each[1] else each[0]) for each in found]

    def index(self, parameter: _Parameter, position: int, rank: int) -> str:
        """What every use has at this position, or nothing if they differ."""
        words = {self.word(use[position]) if len(use) == rank else "" for use in parameter.uses}
        return words.pop() if len(words) == 1 else ""

    def axes(self) -> list[Axis]:
        axes = []
        coordinates = (REQUEST, "q.head", "k.head") if self.is_attention else (REQUEST, "head")
        for name, parameter in self.parameters.items():
            if parameter.storage is None:
                for position, size in enumerate(parameter.axes):
                    index = self.index(parameter, position, len(parameter.axes))
                    if self.word(size) == "batch":
                        kind = "declared" if index == REQUEST else "whole"
                        axes.append(Axis(name, position, REQUEST, kind))
                    elif index in coordinates:
                        axes.append(Axis(name, position, index, "indexed"))
                continue
            if parameter.storage == "dense":
                axes.append(Axis(name, 0, REQUEST, "heads"))
            elif parameter.storage == "paged" and self.index(parameter, 0, 2) == REQUEST:
                axes.append(Axis(name, 0, REQUEST, "indexed"))
            if parameter.axes:
                head = ("q.head" if name == "q" else "k.head") if self.is_attention else "head"
                axes.append(Axis(name, _HEAD_AXES[parameter.storage], head, "heads"))
        return axes


kernel_text = functools.lru_cache(maxsize=256)(KernelText)


def attention_axes(queries: str, keys: str, *results: str, parts: Sequence[str] = ()) -> list[Axis]:
    """Those of the arguments that every attention kernel has, given the storage kinds; and of the
    `parts` of its cache."""
    axes = []
    for name in "q", "k", "v", "out", "lse", *results, *parts:
        storage, head = (keys, "k.head") if name in ("k", "v", *parts) else (queries, "q.head")
        axes.append(Axis(name, _HEAD_AXES[storage], head, "heads"))
        axes += [Axis(name, 0, REQUEST, "heads")] if storage == "dense" else []
    if "ragged" in (queries, keys):  # Starts count from the first token of the whole batch.
        return [axis for axis in axes if axis.coordinate != REQUEST]
    return [*axes, *(Axis(name, 0, REQUEST, "declared") for name in ("kv_lens", "page_table"))]


def axes_of(source: str | bytes, name: str) -> tuple[tuple[tuple[Any, ...], ...], bool]:
    """The fields of each `Axis` along which this kernel can be split, and whether it reads a
    transform's `head`."""
    try:
        kernel = kernel_text(source, name)
    except ValueError:  # The text is not UTF-8, or some CUDA C++ looks like the kernel.
        return (), False
    axes, doubtful = kernel.axes(), kernel.doubtful
    if kernel.is_attention:
        queries, keys = (str(kernel.parameters[name].storage) for name in "qk")
        results = re.findall(r"\bresult\s+(\w+)\s*=(?!=)", kernel.text[slice(*kernel.body)])
        parts = {axis.argument for axis in axes if axis.kind == "heads"} & {*PARTS_OF_CACHE}
        axes = attention_axes(queries, keys, *results, parts=sorted(parts)) + [
            axis for axis in axes if axis.kind != "heads"
        ]
    reads_head = any(coordinate == "head" for _, coordinate in kernel.coordinates())
    return tuple(tuple(axis) for axis in axes if axis.coordinate not in doubtful), reads_head


def for_shard(
    source: str | bytes,
    name: str,
    cut: tuple[tuple[str, int, str, int], ...],
    first_heads: tuple[tuple[str, int], ...],
) -> str:
    """`cut` has the argument, position and coordinate of each axis that is cut down, and how many
    heads it loses. `first_heads` has the shard's start for each head coordinate that is split."""
    kernel = kernel_text(source, name)
    starts = {coordinate: str(first) for coordinate, first in first_heads}
    edits: dict[Span, str] = {}
    if any(coordinate == REQUEST for _, _, coordinate, _ in cut):
        starts[REQUEST] = FIRST_REQUEST
        edits[kernel.first_parameter, kernel.first_parameter] = f"{FIRST_REQUEST}: i32, "
        grow = ("batch", "tokens") if kernel.is_attention else ("batch",)
        for each in kernel.parameters.values():
            edits |= {size: "_" for size in each.axes if kernel.word(size) in grow}
    local: list[Span] = []
    for argument, position, coordinate, lost in cut:
        parameter = kernel.parameters.get(argument)
        if parameter is None:  # It is one that every attention kernel has.
            continue
        if parameter.storage is None:
            edits[parameter.axes[position]] = "batch" if coordinate == REQUEST else "_"
        elif coordinate != REQUEST:
            edits[parameter.axes[0]] = f"({kernel.text[slice(*parameter.axes[0])]}) - {lost}"
            continue
        local += [use[position] for use in parameter.uses if parameter.storage != "dense"]
    for (start, end), coordinate in kernel.coordinates():
        if coordinate in starts and not any(a <= start and end <= b for a, b in local):
            edits[start, end] = f"({coordinate} + {starts[coordinate]})"
    return kernel.edited(edits)
