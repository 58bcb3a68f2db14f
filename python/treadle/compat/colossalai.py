"""ColossalAI's SmoothQuant kernels. Results are int8, rounded toward zero, and saturate."""

import torch
from torch import Tensor

from treadle._compose import Parameter, attend, heads, real, rope_named_turn, table, transform
from treadle._errors import ArgumentError
from treadle.compat._checks import expect_shape

__all__ = [
    "int8_rotary_embedding_fwd",
    "smooth_llama_context_attn_fwd",
    "smooth_token_attention_fwd",
]

_SCORE = "score dot(q, k) * (q_scale * k_scale / sqrt(D))"
_OUTPUT = "output trunc(out * v_scale / out_scale)"


def _scales(*values: float) -> list[Parameter]:
    names = "q_scale", "k_scale", "v_scale", "out_scale"
    return [real(name, value) for name, value in zip(names, values, strict=True)]


def int8_rotary_embedding_fwd(
    q: Tensor, cos: Tensor, sin: Tensor, input_scale: float, output_scale: float
) -> None:
    """Rotates `q` `[tokens, heads, dim]` in place. `cos` and `sin` are `[tokens, dim / 2]`."""
    rows = heads("q", q, "ragged")
    if q.dtype != torch.int8:
        raise ArgumentError(f"'q' must hold int8, not {q.dtype}")
    half = f"tokens, {int(q.shape[2]) // 2}"
    scales = real("input_scale", input_scale), real("output_scale", output_scale)
    transform(
        ["q <- trunc(turn(q * input_scale, token, cosines, sines) / output_scale)"],
        [rows, table("cosines", cos, half), table("sines", sin, half), *scales],
        prelude=rope_named_turn(
            q.shape[2], False, "c, s", "cos c[position, pair] sin s[position, pair]"
        ),
    )


def smooth_llama_context_attn_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    q_input_scale: float,
    k_input_scale: float,
    v_input_scale: float,
    pv_output_scale: float,
    b_start_loc: Tensor,
    b_seq_len: Tensor,
    max_input_len: int,
) -> None:
    """Causal self-attention of packed requests, into `o`."""
    attend(
        *(q, k, v),
        ["keep k.pos <= q.pos", _SCORE, _OUTPUT],
        _scales(q_input_scale, k_input_scale, v_input_scale, pv_output_scale),
        torch.int8,
        q_starts=b_start_loc,
        q_lens=b_seq_len,
        kv_starts=b_start_loc,
        kv_lens=b_seq_len,
        max_q_len=max_input_len,
        out=o,
    )


def smooth_token_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_out: Tensor,
    q_input_scale: float,
    k_input_scale: float,
    v_input_scale: float,
    pv_output_scale: float,
    kv_cache_loc: Tensor,
    kv_cache_start_loc: Tensor,
    kv_cache_seq_len: Tensor,
    max_len_in_batch: int,
    alibi: Tensor | None = None,
) -> None:
    """One token of each request over a pool of slots, into `attn_out`.

    A request's slots end at column `max_len_in_batch` of `kv_cache_loc`.
    """
    for name, tensor in ("q", q), ("k", k), ("v", v), ("attn_out", attn_out):
        expect_shape(name, tensor, None, None, None)
    expect_shape("kv_cache_loc", kv_cache_loc, len(q), None)
    if not 0 <= max_len_in_batch <= kv_cache_loc.shape[1]:
        raise ArgumentError(
            f"'max_len_in_batch' is {max_len_in_batch}, "
            f"but 'kv_cache_loc' has {kv_cache_loc.shape[1]} columns"
        )
    parameters = _scales(q_input_scale, k_input_scale, v_input_scale, pv_output_scale)
    parameters.append(table("kv_cache_seq_len", kv_cache_seq_len, "batch"))
    score = _SCORE
    if alibi is not None:
        parameters.append(table("alibi", alibi, "HQ"))
        score += " + alibi[q.head] * (k.pos - q.pos)"
    # Every request spans all columns, as pages of one slot, and the mask hides the leading ones.
    attend(
        *(q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1)),
        ["keep k.pos >= k.len - kv_cache_seq_len[request]", score, _OUTPUT],
        parameters,
        torch.int8,
        page_table=kv_cache_loc,
        kv_lens=torch.full_like(kv_cache_seq_len, max_len_in_batch),
        out=attn_out.unsqueeze(1),
    )
