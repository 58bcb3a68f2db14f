"""What the tests expect, in plain PyTorch and f64. Nothing here calls Treadle."""

import math
from itertools import accumulate

import torch


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def starts(lengths, dtype=torch.int32):
    return ints([0, *accumulate(lengths)], dtype)


def causal(b, h, i, j):
    return j <= i


def attention(q, k, v, *, keep=None, score=None, scale=None, sinks=None, request=0):
    """Output and LSE of one request, `[seq, heads, dim]`. `i` is a query's absolute position."""
    q, k, v = q.double(), k.double(), v.double()
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    h = torch.arange(q.shape[1])[:, None, None]
    i = torch.arange(len(k) - len(q), len(k))[:, None]
    j = torch.arange(len(k))
    logits = torch.einsum("ihd,jhd->hij", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if score:
        logits = score(logits, request, h, i, j)
    if keep:
        logits = logits.where(keep(request, h, i, j), -math.inf)
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double()[:, None])
    weights = (logits - lse[..., None]).exp().nan_to_num(0)
    return torch.einsum("hij,jhd->ihd", weights, v), lse.T


def packed(qs, ks, vs, **variant):
    """Output and LSE of several requests, end to end."""
    requests = enumerate(zip(qs, ks, vs, strict=True))
    results = [attention(*tensors, request=b, **variant) for b, tensors in requests]
    return tuple(torch.cat(part) for part in zip(*results, strict=True))


def dense(q, k, v, **variant):
    return tuple(x.unflatten(0, q.shape[:2]) for x in packed(q, k, v, **variant))


def requests(lengths, heads, dim, dtype=torch.bfloat16):
    return randn(sum(lengths), heads, dim, dtype=dtype).split(lengths)


def paginate(ks, vs, page_size, dtype=torch.int32):
    """Shuffled pages and their table. Dead slots hold NaN, and dead entries wild numbers."""
    counts = [-(-len(k) // page_size) for k in ks]
    order = torch.randperm(sum(counts) + 2)
    table = torch.randint(-(2**31), 2**31, (len(ks), max(counts) + 2), dtype=dtype)
    pools = [torch.full((len(order) * page_size, *x[0].shape[1:]), math.nan) for x in (ks, vs)]
    for b, pages in enumerate(order[:-2].split(counts)):
        table[b, : len(pages)] = pages
        slots = (pages[:, None] * page_size + torch.arange(page_size)).flatten()[: len(ks[b])]
        pools[0][slots], pools[1][slots] = ks[b].float(), vs[b].float()
    k, v = (pool.to(ks[0].dtype).unflatten(0, (-1, page_size)) for pool in pools)
    return k, v, table


def frequencies(dim, theta=1e4):
    return theta ** (-torch.arange(0, dim, 2, dtype=torch.float64) / dim)


def llama3_frequencies(f, factor=8, low=1, high=4, context=8192):
    smooth = ((context * f / math.tau - low) / (high - low)).clamp(0, 1)
    return smooth * f + (1 - smooth) * f / factor


def turn(x, cos, sin, interleaved=False):
    """Rotates `[..., heads, dim]` by `[..., pairs]`."""
    x, pairs = x.double().clone(), cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    cos, sin = cos.double().unsqueeze(-2), sin.double().unsqueeze(-2)
    a, b = x[..., first], x[..., second]
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def rope(x, positions, f, interleaved=False):
    angles = positions.double()[..., None] * f
    return turn(x, angles.cos(), angles.sin(), interleaved)


def assert_close(actual, expected):
    """Each element within two steps of its dtype at 1 or more, and the whole within one."""
    assert actual.shape == expected.shape
    step = torch.finfo(actual.dtype).eps
    error = (actual.double() - expected).abs()
    assert (error <= 2 * step * expected.abs().clamp_min(1)).all(), f"off by {error.max()}"
    assert error.norm() <= step * expected.norm()


def assert_within(actual, expected, atol, rtol=0.0):
    torch.testing.assert_close(actual.double(), expected.double(), atol=atol, rtol=rtol)
