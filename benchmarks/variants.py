"""Attention variants, each said twice: to Treadle, and as FlexAttention's functions.

The oracle evaluates the functions, so it shares nothing with Treadle.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Setup


@dataclass(frozen=True)
class Variant:
    #: Keywords of `treadle.attention`, or of the spec made from `parameters` and the clauses.
    arguments: dict[str, Any] = field(default_factory=dict)
    mask_mod: Callable[[Any, Any, Tensor, Tensor], Tensor] | None = None
    score_mod: Callable[[Tensor, Any, Any, Tensor, Tensor], Tensor] | None = None
    parameters: str = ""
    keep: str = ""
    score: str = "dot(q, k) / sqrt(128)"
    #: If not, the scores are the weights.
    softmax: bool = True
    #: Whether Treadle too takes the functions, as `treadle.flex_attention` does.
    traced: bool = False
    mask_is_by_head: bool = False

    def sees(self, request: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """`[heads, queries, keys]`, from three vectors. A user's function need not broadcast."""
        function: Any = self.mask_mod
        for axis in 3, 2, 1:
            function = torch.vmap(function, tuple(0 if n == axis else None for n in range(4)))
        return function(request, h, i, j)


FULL = Variant()
CAUSAL = Variant({"causal": True}, lambda b, h, i, j: j <= i)


def alibi(setup: Setup, heads: int = 32) -> Variant:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=setup.device) / heads)
    return Variant(
        {"causal": True, "alibi_slopes": slopes},
        CAUSAL.mask_mod,
        lambda score, b, h, i, j: score + slopes[h] * (j - i),
    )


def softcap(setup: Setup) -> Variant:
    return Variant(
        {"causal": True, "softcap": 50.0},
        CAUSAL.mask_mod,
        lambda score, b, h, i, j: 50 * torch.tanh(score / 50),
    )


def window(setup: Setup, causal: bool = True) -> Variant:
    width = setup.size(1024)
    ahead = 1 if causal else width
    return Variant(
        {"causal": causal, "window": width}, lambda b, h, i, j: (j - i < ahead) & (i - j < width)
    )


def _documents(ids: Tensor) -> Variant:
    return Variant(
        {"ids": ids},
        lambda b, h, i, j: (j <= i) & (ids[i] == ids[j]),
        parameters=f"ids: i32[{len(ids)}]",
        keep="k.pos <= q.pos and ids[q.pos] == ids[k.pos]",
    )


def documents(setup: Setup) -> Variant:
    return _documents(setup.indices([n // setup.size(1500) for n in range(setup.size(8192))]))


def uneven_documents(setup: Setup) -> Variant:
    """Lengths from 100 to 3,000, under ids in no order."""
    draw = random.Random(0)
    ids: list[int] = []
    for name in draw.sample(range(1000), 100):
        ids += [name] * setup.size(draw.randint(100, 3000))
    return _documents(setup.indices(ids[: setup.size(8192)]))


def prefix(setup: Setup) -> Variant:
    length = setup.size(2000)
    return Variant(
        {"prefix": length},
        lambda b, h, i, j: (j <= i) | (j < length),
        parameters="prefix: i32",
        keep="k.pos <= q.pos or k.pos < prefix",
    )


def chunks(setup: Setup) -> Variant:
    size = setup.size(2048)
    return Variant(
        {"chunk": size},
        lambda b, h, i, j: (j <= i) & (i // size == j // size),
        parameters="chunk: i32",
        keep="k.pos <= q.pos and q.pos // chunk == k.pos // chunk",
    )


def window_and_first_keys(setup: Setup) -> Variant:
    width = setup.size(1024)
    return Variant(
        {"width": width},
        lambda b, h, i, j: (j <= i) & ((i - j < width) | (j < 4)),
        parameters="width: i32",
        keep="k.pos <= q.pos and (q.pos - k.pos < width or k.pos < 4)",
    )


def disc(setup: Setup) -> Variant:
    """The tokens are an image of 64 columns, and each sees those within a radius of 12."""
    return Variant(
        mask_mod=lambda b, h, i, j: (i // 64 - j // 64) ** 2 + (i % 64 - j % 64) ** 2 <= 144,
        keep="(q.pos // 64 - k.pos // 64) ** 2 + (q.pos % 64 - k.pos % 64) ** 2 <= 144",
    )


def exclusive_or(setup: Setup) -> Variant:
    size = setup.size(1024)
    return Variant(
        {"size": size},
        lambda b, h, i, j: (i ^ j) < size,
        parameters="size: i32",
        keep="(q.pos ^ k.pos) < size",
    )


def permuted_window(setup: Setup) -> Variant:
    """A window over an order in which runs of 256 tokens are shuffled."""
    run, width = setup.size(256), setup.size(1024)
    runs = torch.arange(setup.size(8192), dtype=torch.int32).view(-1, run)
    order = runs[torch.randperm(len(runs))].flatten().to(setup.device)
    return Variant(
        {"order": order, "width": width},
        lambda b, h, i, j: (order[i] - order[j]).abs() < width,
        parameters="order: i32[_], width: i32",
        keep="abs(order[q.pos] - order[k.pos]) < width",
    )


def sigmoid(setup: Setup) -> Variant:
    return Variant(
        mask_mod=CAUSAL.mask_mod,
        score_mod=lambda score, b, h, i, j: torch.sigmoid(score - 9),
        keep="k.pos <= q.pos",
        score="sigmoid(dot(q, k) / sqrt(128) - 9)",
        softmax=False,
    )


def relative_bias(setup: Setup, heads: int = 32) -> Variant:
    """It is learned, with an entry for each head and distance."""
    table = setup.random(heads, setup.size(8192), dtype=torch.float32).requires_grad_()
    return Variant(
        {"table": table},
        CAUSAL.mask_mod,
        lambda score, b, h, i, j: score + table[h, (i - j).abs()],
        parameters="table: f32[_, _]",
        keep="k.pos <= q.pos",
        score="dot(q, k) / sqrt(128) + table[q.head, q.pos - k.pos]",
    )


STANDARD: dict[str, Callable[[Setup], Variant]] = {
    "causal": lambda setup: CAUSAL,
    "alibi": alibi,
    "softcap": softcap,
    "window": window,
    "documents": documents,
}
FURTHER: dict[str, Callable[[Setup], Variant]] = {
    "prefix": prefix,
    "chunks": chunks,
    "two-sided-window": lambda setup: window(setup, causal=False),
    "window-and-first-keys": window_and_first_keys,
    "uneven-documents": uneven_documents,
    "disc": disc,
    "exclusive-or": exclusive_or,
    "permuted-window": permuted_window,
}
