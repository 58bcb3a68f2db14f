"""FlashAttention-3's functions, with the further keywords that vLLM and SGLang pass."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from treadle._arguments import integer, known_as, rename
from treadle._arrays import needs_gradient
from treadle._compose import Parameter, attend, heads, result_like, table, transform
from treadle._errors import ArgumentError, UnsupportedError
from treadle._merge import merge
from treadle._native import SINKS
from treadle._session import prepare
from treadle._tracers import tracing
from treadle._warm import is_recording, warm
from treadle.compat._checks import GREATEST_I32, expect_shape, expect_tensors, length_hint
from treadle.compat._flash import (
    capacity_of,
    check_append,
    lengths_of,
    paged,
    place_in_cache,
    rotation_of,
    variant_of,
    window_sides,
)

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_SYNONYMS = {"q_v": "qv", "s_aux": "sinks", "block_table": "page_table"}
_HONOURED = "out", "sinks", "alibi_slopes", "return_softmax_lse"
_WITHOUT_EFFECT = "scheduler_metadata", "fa_version", "ver", "cp_rank", "rel_bias_prep_cache"
#: With the value that asks for nothing, as None does too.
_REFUSED = {"dropout_p": 0, "cp_world_size": 1, "only_qv": False} | dict.fromkeys(
    (
        *("cp_tot_seqused_k", "output_scale", "dynamic_causal", "mask_mod", "score_mod"),
        *("block_sparse_tensors", "aux_tensors", "aux_tensor_leading_dims", "rel_bias"),
        *("gather_kv_indices", "gather_kv_valid_length", "sfq", "sfk", "sfv"),
    )
)

_known_as = functools.partial(known_as, cap="softcap", q_starts="cu_seqlens_q")


def _options(further: dict[str, Any], **own: Any) -> dict[str, Any]:
    """The function's `own` arguments, joined by the engines' keywords."""
    options = dict.fromkeys(_HONOURED) | own
    for keyword, value in further.items():
        name = _SYNONYMS.get(keyword, keyword)
        if name in _REFUSED:
            if value is not None and (_REFUSED[name] is None or value != _REFUSED[name]):
                raise UnsupportedError(f"'{name}' is set, which is not supported")
        elif name not in options and name not in _WITHOUT_EFFECT:
            raise TypeError(f"got an unexpected keyword argument '{keyword}'")
        elif name in options and value is not None:
            if options[name] is not None:
                raise ArgumentError(f"'{keyword}' is another name for '{name}'; give only one")
            options[name] = value
    return options


def _latent_keys(k: Tensor, v: Tensor) -> Tensor:
    """The channels of V, then those of K. Engines keep them so, and then it is a view."""
    if v.shape[:-1] != k.shape[:-1]:
        raise ArgumentError(
            f"'k' and 'v' must differ in their last axis alone, but have shapes {list(k.shape)} "
            f"and {list(v.shape)}"
        )
    if not tracing() and not needs_gradient(k, v) and v.dtype == k.dtype:
        is_next = k.data_ptr() == v.data_ptr() + v.shape[-1] * v.itemsize
        shares = is_next and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
        if shares and k.stride() == v.stride() and k.stride(-1) == 1:
            return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat([v, k], -1)


def _variant(
    kv_heads: int, options: dict[str, Any], dim: str = "D"
) -> tuple[list[str], list[Parameter]]:
    descales = {}
    for name in "q_descale", "k_descale", "v_descale":
        if options[name] is not None:
            expect_shape(name, options[name], None, kv_heads)
            descales[name] = table(name, options[name], f"batch, {kv_heads}")
    factors = "".join([f" * {x}[request, k.head]" for x in descales if x != "v_descale"])
    leftpad, window = options.get("cache_leftpad"), options["window_size"]
    (keep, score), parameters = variant_of(
        options["softmax_scale"],
        options["causal"],
        (-1, -1) if window is None else window,
        options["softcap"],
        options["alibi_slopes"],
        leftpad,
        factors,
        dim,
    )
    parameters += descales.values()
    if (
        chunk := min(integer("attention_chunk", options["attention_chunk"] or 0), GREATEST_I32)
    ) > 0:
        first = "" if leftpad is None else " - cache_leftpad[request]"
        keep += f" and (k.pos{first}) // attention_chunk == (q.pos{first}) // attention_chunk"
        parameters.append(Parameter("attention_chunk", "i32", chunk))
    clauses = [keep, score]
    if options["sinks"] is not None:
        expect_shape("sinks", options["sinks"], None)
        clauses.append(SINKS)
        parameters.append(table("sinks", options["sinks"], "HQ"))
    if "v_descale" in descales:
        clauses.append("output out * v_descale[request, k.head]")
    return clauses, parameters


def _attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], **requests: Any) -> Any:
    """Gives the output, and the LSE or None."""
    for name, x in ("q", q), ("k", k), ("v", v):
        expect_tensors(**{name: x})
        if x.ndim < 3:
            raise ArgumentError(f"'{name}' must end in [heads, dim], but has shape {list(x.shape)}")
    kv_heads = operator.index(k.shape[-2])
    variant = _variant(kv_heads, options)
    values: Any = v
    if (qv := options["qv"]) is not None:
        expect_shape("qv", qv, *q.shape[:-1], v.shape[-1])
        if q.itemsize != 2 or any(options[f"{x}_descale"] is not None for x in "qkv"):
            raise UnsupportedError("'qv' goes only with 16-bit inputs that have no descale")
        is_trained = needs_gradient(q, qv, k, v, *[x.value for x in variant[1]])
        k, values = _latent_keys(k, v), operator.index(v.shape[-1])
        fits = values % 64 == 0 and qv.dtype == q.dtype and q.shape[-1] > 0
        if is_trained or tracing() or hasattr(q, "placements") or not fits:
            q = torch.cat([qv, q], -1)
        else:  # The kernel reads both where they are. Its D is then that of the first.
            rest = heads("q_rest", q, "dense" if requests.get("q_starts") is None else "ragged")
            clauses, parameters = _variant(kv_heads, options, f"D + {operator.index(q.shape[-1])}")
            variant = clauses, [rest, *parameters]
            q = qv
    out, lse = options["out"], None
    dtype = out.dtype if out is not None else torch.bfloat16 if q.itemsize == 1 else None
    if options["return_softmax_lse"] and needs_gradient(q, k, v, *[x.value for x in variant[1]]):
        out, lse = attend(q, k, values, *variant, dtype, out=out, lse=True, **requests)
        return out, lse.transpose(-1, -2).contiguous()
    if not options["return_softmax_lse"]:
        return attend(q, k, values, *variant, dtype, out=out, **requests), None
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
    by_token = lse.transpose(-1, -2)
    return attend(q, k, values, *variant, dtype, out=out, lse=by_token, **requests)[0], lse


@warm
@_known_as()
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **further: Any,
) -> Any:
    """Attention on `[batch, seq, heads, dim]`. `return_attn_probs` gives the LSE too."""
    options = _options(
        further,
        softmax_scale=softmax_scale,
        causal=causal,
        qv=qv,
        softcap=softcap,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
    )
    options["return_softmax_lse"] = options["return_softmax_lse"] or return_attn_probs
    out, lse = _attend(q, k, v, options, deterministic=deterministic)
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """On `[batch, seq, 3, heads, dim]`, or with `num_heads_q` on `[batch, seq, all heads, dim]`."""
    expect_tensors(qkv=qkv)
    if qkv.ndim == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - integer("num_heads_q", num_heads_q), 2)
        if odd or kv_heads < 1 or num_heads_q < 1:
            raise ArgumentError(
                f"'qkv' has {qkv.shape[2]} heads, which less 'num_heads_q', {num_heads_q}, "
                "do not divide into those of K and V"
            )
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    else:
        expect_shape("qkv", qkv, None, None, 3, None, None)
        q, k, v = qkv.unbind(2)
    return flash_attn_func(
        *(q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size),
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


@warm
@_known_as(
    kv_starts="cu_seqlens_k", q_lens="seqused_q", kv_lens="seqused_k", max_q_len="max_seqlen_q"
)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **further: Any,
) -> Any:
    """Attention on packed requests. With `page_table` or `block_table`, K and V are paged."""
    options = _options(
        further,
        softmax_scale=softmax_scale,
        causal=causal,
        qv=qv,
        softcap=softcap,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        page_table=None,
    )
    options["return_softmax_lse"] = options["return_softmax_lse"] or return_attn_probs
    expect_shape("cu_seqlens_q", cu_seqlens_q, None)
    if cu_seqlens_k is not None:
        expect_shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0])
    elif seqused_k is None:
        raise ArgumentError("give 'cu_seqlens_k' or 'seqused_k'")
    keys = {"kv_starts": cu_seqlens_k, "kv_lens": seqused_k}
    if options["page_table"] is not None:
        lengths = (
            seqused_k if seqused_k is not None or cu_seqlens_k is None else cu_seqlens_k.diff()
        )
        keys = {"page_table": options["page_table"], "kv_lens": lengths}
    longest = length_hint("max_seqlen_q", max_seqlen_q)
    queries = {"q_starts": cu_seqlens_q, "q_lens": seqused_q, "max_q_len": longest}
    out, lse = _attend(q, k, v, options, **queries, **keys, deterministic=deterministic)
    return out if lse is None else (out, lse)


def _tokens(
    rows: dict[str, Tensor], starts_name: str, starts: Tensor | None
) -> tuple[list[str], list[Parameter]]:
    """Statements that give a token's request `b`, and its index `i` there. Of a token in no
    request, `b` is outside the batch."""
    given = [heads(name, x, "dense" if starts is None else "ragged") for name, x in rows.items()]
    if starts is None:
        return ["let b = request", "let i = token"], given
    statements = [f"let b = search({starts_name}, token)", f"let i = token - {starts_name}[b]"]
    return statements, [*given, table(starts_name, starts)]


def _append(
    new: dict[str, Tensor],
    starts: Tensor | None,
    caches: tuple[Tensor, Tensor],
    pages: Tensor | None,
    lengths: Tensor,
    rotation: tuple[list[Parameter], str] | None,
) -> None:
    statements, parameters = _tokens(new, "cu_seqlens_k_new", starts)
    parameters += [heads("k_cache", caches[0], "paged"), heads("v_cache", caches[1], "paged")]
    parameters.append(table("cache_seqlens", lengths, "batch" if starts is None else None))
    statements.append("let at = select(0 <= b < size(cache_seqlens, 0), cache_seqlens[b] + i, -1)")
    place = place_in_cache(caches[0], pages, "b", parameters)
    tables, rope = rotation or ([], "")
    keys = "turn(k, rotary_seqlens[b] + i, rotary_cos, rotary_sin)" if rotation else "k"
    statements += [f"k_cache[{place}] <- {keys}", f"v_cache[{place}] <- v"]
    transform(statements, [*parameters, *tables], prelude=rope)


def _turned(
    q: Tensor, starts: Tensor | None, advances: bool, tables: list[Parameter], rope: str
) -> Tensor:
    statements, parameters = _tokens({"q": q}, "cu_seqlens_q", starts)
    position = "rotary_seqlens[b]" + (" + i" if advances else "")
    statements.append(f"q_out <- turn(q, {position}, rotary_cos, rotary_sin)")
    return transform(statements, [*parameters, *tables], [result_like(parameters[0])], rope)


@warm
@_known_as(kv_lens="cache_seqlens", block_table="page_table", max_q_len="max_seqlen_q")
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **further: Any,
) -> Any:
    """Appends `k` and `v` to the cache, if given, and attends to it."""
    options = _options(
        further,
        softmax_scale=softmax_scale,
        causal=causal,
        qv=qv,
        softcap=softcap,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        cache_leftpad=cache_leftpad,
        return_softmax_lse=return_softmax_lse,
        page_table=page_table,
    )
    check_append(k, v, rotary_cos, rotary_sin, cache_seqlens)
    expect_shape("q", q, *[None] * (4 if cu_seqlens_q is None else 3))
    batch, queries = q.shape[0], {}
    if cu_seqlens_q is not None:
        expect_shape("cu_seqlens_q", cu_seqlens_q, None)
        batch = cu_seqlens_q.shape[0] - 1
        queries = {"q_starts": cu_seqlens_q, "max_q_len": length_hint("max_seqlen_q", max_seqlen_q)}
    caches, pages = paged(batch, k_cache, v_cache, options["page_table"], cache_batch_idx)
    capacity = functools.partial(capacity_of, k_cache, pages)
    before = lengths = lengths_of(capacity() if cache_seqlens is None else cache_seqlens, q, batch)

    def attend_to(q: Tensor) -> Any:
        try:
            return _attend(q, *caches, options, kv_lens=lengths, page_table=pages, **queries)
        except ArgumentError as error:
            rename(error, {"k": "k_cache", "v": "v_cache"})
            raise

    if k is not None and v is not None:
        expect_shape("cache_seqlens", before, batch)
        expect_shape("k", k, *[None] * (4 if cu_seqlens_k_new is None else 3))
        if cu_seqlens_k_new is not None:
            expect_shape("cu_seqlens_k_new", cu_seqlens_k_new, batch + 1)
        lengths = before + (k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff())
        # A bad argument is refused before the cache changes. A replay sees to that by itself.
        if not tracing() and not is_recording():
            prepare(attend_to, q)
        rotation = None
        if rotary_cos is not None:
            tables, rope = rotation_of(rotary_cos, rotary_sin, rotary_interleaved, q.shape[-1])
            first = before if rotary_seqlens is None else rotary_seqlens
            expect_shape("rotary_seqlens", first, batch)
            rotation = [*tables, table("rotary_seqlens", first)], rope
            # To FlashAttention, a side of the window that spans the cache is no limit.
            left, right = window_sides(window_size)
            longest = q.shape[1] if cu_seqlens_q is None else queries["max_q_len"] or q.shape[0]
            is_local = (
                bool(attention_chunk) or 0 <= left < capacity() - 1 or 0 <= right < longest - 1
            )
            q = _turned(q, cu_seqlens_q, causal or is_local, *rotation)
        _append({"k": k, "v": v}, cu_seqlens_k_new, caches, pages, before, rotation)
    out, lse = attend_to(q)
    return out if lse is None else (out, lse, None, None)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins `[splits, batch, seq, heads, dim]` by LSEs `[splits, batch, seq, heads]`."""
    expect_shape("out_partial", out_partial, None, None, None, None, None)
    expect_shape("lse_partial", lse_partial, *out_partial.shape[:-1])
    if out is not None:
        expect_shape("out", out, *out_partial.shape[1:])
    joined, lse = merge(out_partial, lse_partial)
    return joined.to(out_dtype or joined.dtype) if out is None else out.copy_(joined), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """An empty tensor: Treadle's kernels share out their work themselves."""
    expect_tensors(cache_seqlens=cache_seqlens)
    return cache_seqlens.new_empty(0, dtype=torch.int32)
