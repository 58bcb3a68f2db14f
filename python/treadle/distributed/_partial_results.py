"""Results that grow block by block. They are large and in f32, and folding several blocks into them
at once moves half the bytes."""

from typing import Any

from torch import Tensor

from treadle._dtypes import dtype_name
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
    """Of terms that are `[batch, seq, heads, dim]`. It may overwrite them."""

    def __init__(self, result: Tensor, options: dict[str, Any]) -> None:
        self._result, self._options = result, options
        self._terms: list[Tensor] = []

    def add(self, term: Tensor) -> None:
        self._terms.append(term)
        if len(self._terms) > _AT_ONCE:
            self._fold_into(self._terms[0])

    def finish(self) -> None:
        """Writes `result`, which is the only rounding."""
        self._fold_into(self._result)

    def _fold_into(self, total: Tensor) -> None:
        row = "[{}, {}]".format(*total.shape[2:])
        names = [f"term{index}" for index in range(len(self._terms))]
        text = (
            f"transform sum_of_terms({', '.join(f'{name}: dense f32{row}' for name in names)})"
            f" -> (total: dense {dtype_name(total.dtype, 'total')}{row})"
            f" {{ total <- {' + '.join(names)} }}"
        )
        Kernel(Recipe(text, "", (), "<sum>", ""), **self._options)(*self._terms, total=total)
        self._terms = [total]
