"""What the stand-ins for FlashAttention 2 and 3 share."""

import operator
from typing import Any

import torch
from torch import Tensor

from treadle._arguments import integer, number
from treadle._compose import Parameter, real, rope_named_turn, table
from treadle._errors import ArgumentError
from treadle._native import AHEAD, ALIBI, BEHIND, CAUSAL, CAUSAL_ALIBI, SOFTCAP
from treadle._warm import is_tensor
from treadle.compat._checks import GREATEST_I32, expect_shape, expect_tensors, integers


def window_sides(window_size: Any) -> tuple[int, int]:
    sides = integers("window_size", window_size)
    if len(sides) != 2:
        raise ArgumentError(f"'window_size' must be (left, right), but is {sides}")
    return min(sides[0], GREATEST_I32), min(sides[1], GREATEST_I32)


def variant_of(
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
    leftpad: Tensor | None = None,
    factors: str = "",
    dim: str = "D",
) -> tuple[list[str], list[Parameter]]:
    """The clauses `keep` and `score`, and their parameters. `factors` follow the scale, whose
    default is by `dim`."""
    left, right = window_sides(window_size)
    keep = [CAUSAL] if causal else []
    score, parameters = f"dot(q, k) / sqrt({dim})", []
    if left >= 0:
        keep.append(f"{BEHIND} <= left")
        parameters.append(Parameter("left", "i32", left))
    if right >= 0 and not causal:
        keep.append(f"{AHEAD} <= right")
        parameters.append(Parameter("right", "i32", right))
    if leftpad is not None:
        expect_shape("cache_leftpad", leftpad, None)
        if leftpad.is_floating_point():
            raise ArgumentError(f"'cache_leftpad' must hold integers, not {leftpad.dtype}")
        keep.append("k.pos >= cache_leftpad[request]")
        parameters.append(table("cache_leftpad", leftpad, "batch"))
    if scale is not None:
        score = "dot(q, k) * softmax_scale"
        parameters.append(real("softmax_scale", scale))
    score += factors
    if (softcap := number("softcap", softcap)) > 0:
        score = SOFTCAP.format(score, "cap")
        parameters.append(real("cap", softcap))
    if slopes is not None:
        expect_tensors(alibi_slopes=slopes)
        axes, at = ("batch, HQ", "request, q.head") if slopes.ndim == 2 else ("HQ", "q.head")
        score = (CAUSAL_ALIBI if causal else ALIBI).format(score, f"alibi_slopes[{at}]")
        parameters.append(table("alibi_slopes", slopes, axes))
    return [f"keep {' and '.join(keep) or 'true'}", f"score {score}"], parameters


def paged(
    batch: int,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    cache_batch_idx: Tensor | None,
) -> tuple[tuple[Tensor, Tensor], Tensor | None]:
    """The caches, and their page table. With none, they have a row for each request."""
    if block_table is not None and cache_batch_idx is not None:
        raise ArgumentError("'cache_batch_idx' cannot be used with 'block_table'")
    for name, tensor in ("k_cache", k_cache), ("v_cache", v_cache):
        expect_shape(name, tensor, None, None, None, None)
    if cache_batch_idx is not None:
        expect_shape("cache_batch_idx", cache_batch_idx, batch)
        return (k_cache, v_cache), cache_batch_idx[:, None]  # Each row of the cache is one page.
    if block_table is not None:
        expect_shape("block_table", block_table, batch, None)
        return (k_cache, v_cache), block_table
    if hasattr(k_cache, "placements") and k_cache.shape[0] != batch:
        # A slice of its shards would be a copy.
        raise ArgumentError(
            "'k_cache' is a DTensor, so it must have exactly one row for each request"
        )
    return (k_cache[:batch], v_cache[:batch]), None


def capacity_of(k_cache: Tensor, pages: Tensor | None) -> int:
    """Ask only where it matters, so that other calls stay warm when the page table grows."""
    return k_cache.shape[1] if pages is None else k_cache.shape[1] * pages.shape[-1]


def check_append(k: Any, v: Any, rotary_cos: Any, rotary_sin: Any, cache_seqlens: Any) -> None:
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ArgumentError("'k' and 'v' go together, and need 'cache_seqlens'")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ArgumentError("'rotary_cos' and 'rotary_sin' go together, and need 'k' and 'v'")


def place_in_cache(
    k_cache: Tensor, pages: Tensor | None, request: str, parameters: list[Parameter]
) -> str:
    """The page and offset of position `at` of that request. It adds what it reads."""
    if pages is None:
        return f"{request}, at"
    size = operator.index(k_cache.shape[1])
    parameters.append(table("block_table", pages, "batch, _" if request == "request" else None))
    inside = f"0 <= at // {size} < size(block_table, 1)"
    return f"select({inside}, block_table[{request}, at // {size}], -1), at % {size}"


def lengths_of(cache_seqlens: Any, q: Tensor, batch: int) -> Tensor:
    """One for each request."""
    if is_tensor(cache_seqlens) and cache_seqlens.ndim > 0:
        is_shared = cache_seqlens.shape == (1,) and batch != 1
        return cache_seqlens.expand(batch) if is_shared else cache_seqlens
    if is_tensor(cache_seqlens) and cache_seqlens.device == q.device:
        return cache_seqlens.expand(batch)
    length = min(integer("cache_seqlens", cache_seqlens), GREATEST_I32)
    return q.new_full((batch,), length, dtype=torch.int32)


def rotation_of(
    cos: Tensor, sin: Tensor, interleaved: bool, dim: int
) -> tuple[list[Parameter], str]:
    """The tables, and the rope `turn` that reads them."""
    expect_shape("rotary_cos", cos, None, None)
    expect_shape("rotary_sin", sin, *cos.shape)
    if not 0 < 2 * cos.shape[1] <= dim:
        raise ArgumentError(
            f"'rotary_cos' has {cos.shape[1]} columns, one for each pair, "
            f"but a head has {dim} channels"
        )
    clauses = "cos c[position, pair] sin s[position, pair]"
    rope = rope_named_turn(2 * cos.shape[1], interleaved, "c, s", clauses)
    return [table("rotary_cos", cos), table("rotary_sin", sin)], rope
