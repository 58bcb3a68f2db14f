"""Results that grow block by block. They are large and in f32, and folding several blocks into them
at once moves half the bytes."""

from typing import Any

from torch import Tensor

from treadle._kernel import Kernel
from treadle._merge import merge
from treadle._recipe import Recipe

_AT_ONCE = 4


class MergedOutput:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._parts: list[tuple[Tensor, Tensor]] = []

    def add(self, part: tuple[Tensor, Tensor]) -> None:
        self._parts.append(part)
        if len(self._parts) > _AT_ONCE:
            self.finish()

    def finish(self) -> tuple[Tensor, Tensor]:
        """The output and the LSE."""
        if len(self._parts) > 1:
            outputs, lses = zip(*self._parts, strict=True)
            self._parts = [merge(outputs, lses, **self._options)]
        return self._parts[0]


class Sum:
    """Adds to `total`, which is `[batch, seq, heads, dim]`."""

    def __init__(self, total: Tensor, options: dict[str, Any]) -> None:
        self._total, self._options = total, options
        self._terms: list[Tensor] = []

    def add(self, term: Tensor) -> None:
        self._terms.append(term)
        if len(self._terms) == _AT_ONCE:
            rows = "dense f32[{}, {}]".format(*self._total.shape[2:])
            names = [f"term{index}" for index in range(1 + _AT_ONCE)]
            text = (
                f"transform sum_of_terms({', '.join(f'{name}: {rows}' for name in names)})"
                f" -> (total: {rows}) {{ total <- {' + '.join(names)} }}"
            )
            kernel = Kernel(Recipe(text, "", (), "<sum>", ""), **self._options)
            kernel(self._total, *self._terms, total=self._total)
            self._terms.clear()

    def finish(self) -> None:
        while self._terms:
            self._total.add_(self._terms.pop(0))
