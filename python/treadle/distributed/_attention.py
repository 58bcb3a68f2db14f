"""Checks a call on every rank, chooses a scheme, and ties its two passes to autograd."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from treadle._arguments import count, number
from treadle._arrays import describe, needs_gradient
from treadle._compose import _autocast
from treadle._errors import ArgumentError, UnsupportedError
from treadle._kernel import Kernel
from treadle.distributed._all_to_all import AllToAll
from treadle.distributed._compiled import CompiledVariant
from treadle.distributed._group import Group, described
from treadle.distributed._keywords import KeywordVariant
from treadle.distributed._ring import Ring
from treadle.distributed._shards import check_halves
from treadle.distributed._variant import Block, Results, Tables, Variant

_HALVES = torch.float16, torch.bfloat16


@torch.compiler.disable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    scheme: str | None = None,
    kernel: Kernel | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    q_starts: Tensor | None = None,
    kv_starts: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    target: str | None = None,
    deterministic: bool = False,
    precision: Literal["exact", "8bit"] = "exact",
    free_sms: int = 0,
    **others: Any,
) -> Any:
    """`treadle.attention` of the whole sequence, for this rank's queries.

    `q`, `k` and `v` are this rank's shards, as `shard` makes them. Every other tensor is whole, and
    the same on all ranks. `score_mod` and `mask_mod` are FlexAttention's, and apply after the other
    keywords. With `kernel`, a compiled spec, the other keywords are its arguments. `scheme` is
    "ring", "all_to_all", or None for the one that moves fewer bytes.
    """
    ranks = Group(group)
    with ranks.agreement() as facts:
        for name, x in {"q": q, "k": k, "v": v}.items():
            facts |= described(name, x)
        is_packed = q_starts is not None or kv_starts is not None
        q, k, v = _as_dense(_autocast(q, k, v), is_packed)
        queries, keys = q.shape[1] * ranks.size, k.shape[1] * ranks.size
        starts = _starts(q_starts, kv_starts, queries, keys) if is_packed else None
        counts = len(q) if starts is None else len(starts) - 1, q.shape[2], queries, keys
        options: dict[str, Any] = {
            "backend": backend,
            "target": target,
            "deterministic": bool(deterministic),
            "free_sms": count("free_sms", free_sms),
        }
        tensors = {"alibi_slopes": alibi_slopes, "bias": bias, "sinks": sinks}
        given = {name: x for name, x in tensors.items() if x is not None}
        variant: Variant
        if kernel is None:
            for name, value in others.items():
                if value is not None and value is not False:
                    raise UnsupportedError(f"treadle.distributed.attention does not take '{name}'")
            for name, x in given.items():
                facts |= described(name, x)
            variant = KeywordVariant(
                *(counts, starts, options),
                q.shape[3] ** -0.5 if scale is None else number("scale", scale),
                bool(causal),
                None if window is None else count("window", window),
                None if softcap is None else number("softcap", softcap),
                precision,
            )
            tables = variant.compose(given, score_mod, mask_mod, q.device)
            dtype = q.dtype if out_dtype is None else out_dtype
        else:
            rest: dict[str, Any] = {
                "window": window,
                "scale": scale,
                "softcap": softcap,
                "causal": causal or None,
                "score_mod": score_mod,
                "mask_mod": mask_mod,
                "out_dtype": out_dtype,
                "precision": None if precision == "exact" else precision,
            }
            given |= {name: x for name, x in rest.items() if x is not None}
            variant = CompiledVariant(counts, starts, options, kernel)
            tables, dtype = variant.bind([q, k, v], given | others)
        if dtype not in (*_HALVES, torch.float32):
            raise UnsupportedError(f"'out_dtype' must be float16, bfloat16 or float32, not {dtype}")
        _rehearse(variant, q, k, v, tables, dtype)
        if scheme != "all_to_all" and (kernel is not None or mask_mod is not None):
            digest = variant.survey(q, k, v, tables, 2 * ranks.size)
            facts["what the tables of integers hold"] = digest
        plan = _plan(scheme, ranks, variant, q, k, v)
        facts |= variant.facts() | {
            "'starts'": str(starts),
            "'scheme'": type(plan).__name__,
            "the dtypes of Q and the output": str((q.dtype, dtype)),
        }
        for name, x in tables.items():
            facts |= described(name, x)
    out, lse = _Passes.apply(plan, dtype, [*tables], q, k, v, *tables.values())
    out, lse = (out[0], lse[0]) if is_packed else (out, lse)
    return (out, lse) if return_lse else out


def _as_dense(tensors: Sequence[Tensor], is_packed: bool) -> list[Tensor]:
    q, k, v = tensors
    for name, x in ("q", q), ("k", k), ("v", v):
        describe(name, x, "[tokens, heads, dim]" if is_packed else "[batch, seq, heads, dim]")
        check_halves(name, x, -3)
        if x.dtype not in _HALVES:
            raise UnsupportedError(f"'{name}' must hold float16 or bfloat16, not {x.dtype}")
    if not is_packed and not len(q) == len(k) == len(v):
        raise ArgumentError(f"'q', 'k' and 'v' have batches of {len(q)}, {len(k)} and {len(v)}")
    return [x[None] if is_packed else x for x in (q, k, v)]


def _starts(q_starts: Any, kv_starts: Any, queries: int, keys: int) -> list[int]:
    """They come to the host, which plans the transfers by them."""
    for name, x in ("q_starts", q_starts), ("kv_starts", kv_starts):
        if not isinstance(x, Tensor) or x.ndim != 1 or x.dtype not in (torch.int32, torch.int64):
            raise ArgumentError(f"'{name}' must be a tensor of int32 or int64 with one axis")
    starts = q_starts.tolist()
    if queries != keys or starts != kv_starts.tolist():
        raise UnsupportedError("packed queries and keys must have the same tokens and starts")
    if starts[:1] != [0] or starts != sorted(starts) or starts[-1] > queries:
        raise ArgumentError(
            f"'q_starts' must rise from 0 to at most {queries}, the length of the whole sequence"
        )
    return starts


def _rehearse(
    variant: Variant, q: Tensor, k: Tensor, v: Tensor, tables: Tables, dtype: torch.dtype
) -> None:
    """An empty batch launches nothing, and meets the kernels' checks before any transfer."""
    wanted = [name for name, x in {"q": q, "k": k, "v": v, **tables}.items() if needs_gradient(x)]
    with torch.no_grad():
        block = Block(q[:0], k[:0], v[:0])
        out, lse = variant.forward(block, tables, dtype)
        variant.backward(block, tables, Results(out, lse, out, lse), wanted)


def _plan(
    scheme: str | None, group: Group, variant: Variant, q: Tensor, k: Tensor, v: Tensor
) -> Ring | AllToAll:
    ring, heads_divide = Ring(group, variant), k.shape[2] % group.size == 0
    obstacle = variant.why_not_merged()
    if scheme is None and obstacle:
        scheme = "all_to_all"
    if scheme == "ring" and obstacle:
        raise UnsupportedError(f"the scheme 'ring' merges results, but {obstacle}")
    if scheme is None:
        of_keys = k.numel() + v.numel()
        of_queries = q.numel() + q.shape[:3].numel() * v.shape[3]
        traded = (of_keys + of_queries) * (group.size - 1) / group.size
        is_less = traded < ring.most_chunks_received() * of_keys / 2
        scheme = "all_to_all" if heads_divide and (is_less or group.size == 1) else "ring"
    if scheme not in ("ring", "all_to_all"):
        raise ArgumentError(f"'scheme' must be 'ring', 'all_to_all' or None, not {scheme!r}")
    if scheme == "all_to_all" and not heads_divide:
        raise ArgumentError(
            f"the scheme 'all_to_all' needs KV heads that divide among the ranks, "
            f"but there are {k.shape[2]} for {group.size}; "
            + (f"'ring' cannot be used, because {obstacle}" if obstacle else "use 'ring'")
        )
    return ring if scheme == "ring" else AllToAll(group, variant)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Ring | AllToAll, dtype: torch.dtype, names: list[str], *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k, v, *tables = inputs
        out, lse, kept = plan.forward(q, k, v, dict(zip(names, tables, strict=True)), dtype)
        ctx.plan, ctx.names = plan, names
        ctx.save_for_backward(*tables, *kept)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError("treadle.distributed.attention has no second derivative")
        names, saved = ["q", "k", "v", *ctx.names], ctx.saved_tensors
        tables = dict(zip(ctx.names, saved, strict=False))
        needs = zip(names, ctx.needs_input_grad[3:], strict=True)
        wanted = [name for name, is_needed in needs if is_needed]
        found = ctx.plan.backward(saved[len(tables) :], incoming, tables, wanted)
        found |= {name: ctx.plan.group.all_reduce(found[name]) for name in wanted if name in tables}
        # The engine casts each to its input's dtype.
        return None, None, None, *map(found.get, names)
