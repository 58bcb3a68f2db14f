"""DeepSeek's latent attention, on all keys and on the top 2,048 of 8,192.

The cases named fp8 read its token of 656 bytes, and those named e4m3 a cache with no steps.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import treadle
from benchmarks.case import Cases, Options, Run, Setup, Workload
from benchmarks.problem import Problem, relative_error
from benchmarks.sets.caches import LATENT, latent_cache


def _requests(heads: int, queries: int, setup: Setup) -> Problem:
    batch = setup.size(128)
    problem = Problem.latent(setup, [queries] * batch, [setup.size(4096)] * batch, heads)
    return replace(problem, page_size=64)


def _on_pages(problem: Problem) -> Workload:
    subject = partial(problem.treadle, keys="paged")
    return Workload({"treadle": subject}, flops=problem.flops, bytes=problem.cache_bytes)


def _decode(heads: int, queries: int, setup: Setup) -> Workload:
    return _on_pages(_requests(heads, queries, setup))


def _decode_e4m3(heads: int, setup: Setup) -> Workload:
    problem = _requests(heads, 1, setup)
    k = problem.k.to(torch.float8_e4m3fn)
    return _on_pages(replace(problem, k=k, v=k[..., :512]))


def _decode_fp8(heads: int, queries: int, setup: Setup) -> Workload:
    wide = _requests(heads, queries, setup)

    def subject(options: Options) -> Run:
        k = torch.cat((LATENT.rounded(wide.k[..., :512]), wide.k[..., 512:]), -1)
        out = wide.q.new_full((len(wide.q), heads, 512), math.nan)
        arguments = {**wide.pages, **latent_cache(wide.pages["k"]), **wide.variant.arguments}
        arguments |= {"out": wide.dense(out), **options}
        call = partial(treadle.attention, wide.dense(wide.q), **arguments)
        return Run(call, replace(wide, k=k, v=k[..., :512]).error)

    return Workload({"treadle": subject}, flops=wide.flops, bytes=len(wide.k) * 656)


def _top_k(batch: int, queries: int, heads: int, setup: Setup, is_fp8: bool = False) -> Workload:
    batch, queries = setup.size(batch), setup.size(queries)
    keys, chosen = setup.size(8192), setup.size(2048)
    q, k = setup.random(batch * queries, heads, 576), setup.random(batch * keys, 1, 576)
    slots = torch.rand(batch, queries, keys, device=setup.device).topk(chosen).indices
    slots += keys * torch.arange(batch, device=setup.device)[:, None, None]
    indices, pages = slots.flatten(0, 1).int(), k.unflatten(0, (-1, setup.size(64)))
    cache = latent_cache(pages) if is_fp8 else {"k": pages, "v": pages[..., :512]}

    def error(out: Tensor) -> float:
        rows = slice(None, None, max(len(q) // 16, 1))
        seen = k[indices[rows], 0].double()
        if is_fp8:
            seen[..., :512] = LATENT.rounded(seen[..., :512])
        weights = (q[rows].double() @ seen.mT / math.sqrt(576)).softmax(-1)
        found = relative_error(out[rows], weights @ seen[..., :512])
        return found if out.isfinite().all() else math.inf

    def subject(options: Options) -> Run:
        arguments = {"indices": indices, "out": q.new_full((len(q), heads, 512), math.nan)}
        return Run(partial(treadle.attention, q, **cache, **arguments, **options), error)

    return Workload({"treadle": subject}, flops=2 * indices.numel() * heads * (576 + 512))


def cases() -> Cases:
    found: Cases = {
        f"{heads}-heads-x{queries}": partial(_decode, heads, queries)
        for heads in (16, 64, 128)
        for queries in (1, 2)
    }
    for heads in 64, 128:
        found[f"top-k-prefill-{heads}-heads"] = partial(_top_k, 1, 4096, heads)
        found[f"top-k-decode-{heads}-heads"] = partial(_top_k, 128, 1, heads)
        found[f"e4m3-{heads}-heads-x1"] = partial(_decode_e4m3, heads)
        for queries in 1, 2:
            name = f"{heads}-heads-x{queries}"
            found[f"fp8-{name}"] = partial(_decode_fp8, heads, queries)
            found[f"fp8-top-k-decode-{name}"] = partial(_top_k, 128, queries, heads, is_fp8=True)
    for batch in 1, 16:
        name = f"top-k-decode-128-heads-batch-{batch}"
        found[name] = partial(_top_k, batch, 1, 128)
        found[f"fp8-{name}"] = partial(_top_k, batch, 1, 128, is_fp8=True)
    found["fp8-top-k-prefill-128-heads"] = partial(_top_k, 1, 4096, 128, is_fp8=True)
    return found
