"""The forward pass of FlashAttention 2's functions."""

import operator
from typing import Any

import torch
from torch import Tensor

from treadle._compose import (
    Parameter,
    attend,
    heads,
    real,
    result_like,
    rope_named_turn,
    table,
    transform,
)
from treadle._errors import ArgumentError
from treadle._session import prepare, tracing
from treadle.compat._checks import expect_shape, refuse_if_set

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def _variant(
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
    leftpad: Tensor | None = None,
) -> tuple[list[str], list[Parameter]]:
    """The clauses and parameters for these options."""
    left, right = window_size
    keep = ["k.pos <= q.pos"] if causal else []
    score, parameters = "dot(q, k) / sqrt(D)", []
    if left >= 0:
        keep.append("q.pos - k.pos <= left")
        parameters.append(Parameter("left", "i32", left))
    if right >= 0 and not causal:
        keep.append("k.pos - q.pos <= right")
        parameters.append(Parameter("right", "i32", right))
    if leftpad is not None:
        keep.append("k.pos >= cache_leftpad[request]")
        parameters.append(table("cache_leftpad", leftpad, "batch"))
    if scale is not None:
        score = "dot(q, k) * softmax_scale"
        parameters.append(real("softmax_scale", scale))
    if softcap > 0:
        score = f"softcap({score}, cap)"
        parameters.append(real("cap", softcap))
    if slopes is not None:
        axes, at = ("batch, HQ", "request, q.head") if slopes.ndim == 2 else ("HQ", "q.head")
        distance = "(q.pos - k.pos)" if causal else "abs(q.pos - k.pos)"
        score += f" - alibi_slopes[{at}] * {distance}"
        parameters.append(table("alibi_slopes", slopes, axes))
    return [f"keep {' and '.join(keep) or 'true'}", f"score {score}"], parameters


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """Attention on `[batch, seq, heads, dim]`."""
    refuse_if_set(dropout_p=dropout_p, return_attn_probs=return_attn_probs)
    return attend(q, k, v, *_variant(softmax_scale, causal, window_size, softcap, alibi_slopes))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """Attention on packed requests. With `block_table`, K and V are paged."""
    refuse_if_set(dropout_p=dropout_p, return_attn_probs=return_attn_probs)
    keys: dict[str, Any] = {"kv_starts": cu_seqlens_k}
    if block_table is not None:
        keys = {"page_table": block_table, "kv_lens": cu_seqlens_k.diff()}
    variant = _variant(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(q, k, v, *variant, q_starts=cu_seqlens_q, max_q_len=max_seqlen_q, **keys)


def _append(
    new: dict[str, Tensor],
    caches: tuple[Tensor, Tensor],
    lengths: Tensor,
    pages: Tensor | None,
    rotary: tuple[Tensor, Tensor, bool, bool] | None,
) -> Tensor:
    """Writes the new K and V after `lengths`, in one launch, and gives Q, rotated like K."""
    q, k, v = (heads(name, new[name], "dense") for name in "qkv")
    keys, values = heads("k_cache", caches[0], "paged"), heads("v_cache", caches[1], "paged")
    parameters = [k, v, keys, values, table("cache_seqlens", lengths, "batch")]
    statements = ["let at = cache_seqlens[request] + token"]
    place = "request, at"
    if pages is not None:
        size = operator.index(caches[0].shape[1])
        parameters.append(table("block_table", pages, "batch, _"))
        inside = f"0 <= at // {size} < size(block_table, 1)"
        place = f"select({inside}, block_table[request, at // {size}], -1), at % {size}"
    statements.append(f"v_cache[{place}] <- v")
    if rotary is None:
        transform([*statements, f"k_cache[{place}] <- k"], parameters)
        return new["q"]

    cos, sin, interleaved, q_advances = rotary
    expect_shape("rotary_cos", cos, None, None)
    expect_shape("rotary_sin", sin, *cos.shape)
    tables = [table("rotary_cos", cos), table("rotary_sin", sin)]
    clauses = "cos c[position, pair] sin s[position, pair]"
    rope = rope_named_turn(2 * cos.shape[1], interleaved, "c, s", clauses)
    statements.append(f"k_cache[{place}] <- turn(k, at, rotary_cos, rotary_sin)")
    position = "cache_seqlens[request]" + (" + token" if q_advances else "")
    turn_q = f"q_out <- turn(q, {position}, rotary_cos, rotary_sin)"
    if new["q"].shape[1] == new["k"].shape[1]:
        return transform([*statements, turn_q], [q, *parameters, *tables], [result_like(q)], rope)
    transform(statements, [*parameters, *tables], prelude=rope)
    return transform([turn_q], [q, parameters[4], *tables], [result_like(q)], rope)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the cache, if given, and attends to it. `num_splits` has no effect."""
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ArgumentError("'k' and 'v' go together, and need 'cache_seqlens'")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ArgumentError("'rotary_cos' and 'rotary_sin' go together, and need 'k' and 'v'")
    if block_table is not None and cache_batch_idx is not None:
        raise ArgumentError("'cache_batch_idx' cannot be used with 'block_table'")
    for name, tensor in ("q", q), ("k_cache", k_cache), ("v_cache", v_cache):
        expect_shape(name, tensor, None, None, None, None)

    # With cache_batch_idx, each row of the cache is one page.
    pages = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    caches = (k_cache, v_cache) if pages is not None else (k_cache[: len(q)], v_cache[: len(q)])
    lengths: Any = cache_seqlens
    if lengths is None:
        lengths = k_cache.shape[1] * (1 if pages is None else pages.shape[-1])
    if not isinstance(lengths, Tensor):
        lengths = q.new_full((len(q),), lengths, dtype=torch.int32)
    variant = _variant(softmax_scale, causal, window_size, softcap, alibi_slopes, cache_leftpad)

    def attend_to(q: Tensor, lengths: Tensor) -> Any:
        lse = True if return_softmax_lse else None
        return attend(q, *caches, *variant, kv_lens=lengths, page_table=pages, lse=lse)

    if k is not None and v is not None:
        if not tracing():
            prepare(attend_to, q, lengths)  # A bad argument is refused before the cache changes.
        q_advances = causal or max(window_size) >= 0
        rotary = (rotary_cos, rotary_sin, rotary_interleaved, q_advances)
        new = {"q": q, "k": k, "v": v}
        q = _append(new, caches, lengths, pages, None if rotary_cos is None else rotary)
        lengths = lengths + k.shape[1]
    results = attend_to(q, lengths)
    return (results[0], results[1].transpose(1, 2)) if return_softmax_lse else results
