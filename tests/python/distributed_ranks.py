"""The ranks of test_distributed.py."""

import functools
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import oracle
import treadle
from oracle import randn
from ranks import main
from treadle.distributed import attention, gather, shard

#: They divide among 2, 3 and 4 ranks.
LENGTH, HEADS = 72, 12
DOCUMENTS = [5, 0, 31, 2, 28]
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def error_of(found, wanted):
    """In roundings to bf16."""
    assert found.shape == wanted.shape and found.isfinite().equal(wanted.isfinite())
    found, wanted = (x.double().nan_to_num(0, 0, 0) for x in (found, wanted))
    return float((found - wanted).norm() / wanted.norm() / 2**-9)


def both_passes(function, inputs, seeds):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    given = [seed.to(x.dtype) for seed, x in zip(seeds, results, strict=True)]
    return [x.detach() for x in (*results, *torch.autograd.grad(results, leaves, given))]


def near_by_table(table):
    return lambda s, b, h, i, j: s + table[h, (i - j).clamp(-4, 3)] * (b + 1)


def in_window(b, h, i, j):
    return (j <= i) & (i - j < 7)


#: Each has the shapes of its tables, and gives from them Treadle's keywords and the oracle's.
VARIANTS = {
    "everything": ([], lambda: ({"scale": 0.3}, {"scale": 0.3})),
    "causal": ([], lambda: ({"causal": True}, {"keep": oracle.causal})),
    "window": ([], lambda: ({"causal": True, "window": 7}, {"keep": in_window})),
    "two-sided": ([], lambda: ({"window": 14}, {"keep": lambda b, h, i, j: abs(i - j) < 14})),
    "sinks": (
        [[HEADS]],
        lambda x: ({"causal": True, "window": 7, "sinks": x}, {"keep": in_window, "sinks": x}),
    ),
    "bias": (
        [[HEADS, 1, LENGTH], [HEADS]],
        lambda bias, slopes: (
            {"bias": bias, "softcap": 2, "alibi_slopes": slopes / 64},
            {
                "score": lambda s, b, h, i, j: (
                    2 * (s / 2).tanh() + bias[h, 0, j] - slopes[h] / 64 * abs(i - j)
                )
            },
        ),
    ),
    "traced": (
        [[HEADS, 8]],
        lambda x: (
            {
                "score_mod": near_by_table(x),
                "mask_mod": lambda b, h, i, j: (i + j + h) % 3 > 0,
                "causal": True,
            },
            {
                "score": near_by_table(x),
                "keep": lambda b, h, i, j: ((i + j + h) % 3 > 0) & (j <= i),
            },
        ),
    ),
}


def compare(name, packed, queries=LENGTH, **options):
    shapes, variant = VARIANTS[name]
    lead = [] if packed else [2]
    inputs = [randn(*lead, n, HEADS, 16) for n in (queries, LENGTH, LENGTH)]
    inputs += [torch.randn(shape) for shape in shapes]
    seeds = [randn(*lead, queries, HEADS, 16), randn(*lead, queries, HEADS)]
    starts, used = oracle.starts(DOCUMENTS), sum(DOCUMENTS) if packed else None

    def sharded(q, k, v, *tables):
        keywords = variant(*tables)[0] | (
            {"q_starts": starts, "kv_starts": starts} if packed else {}
        )
        shards = [shard(x, dim=-3) for x in (q, k, v)]
        results = attention(*shards, return_lse=True, **keywords, **options)
        return [gather(x, dim=len(lead))[:used] for x in results]

    def exact(q, k, v, *tables):
        if not packed:
            return oracle.dense(q, k, v, **variant(*tables)[1])
        return oracle.packed(*[x[:used].split(DOCUMENTS) for x in (q, k, v)], **variant(*tables)[1])

    seeds = [x[:used] for x in seeds]
    found = both_passes(sharded, inputs, seeds)
    wanted = both_passes(exact, [x.double() for x in inputs], seeds)
    assert [x.dtype for x in found[2:]] == [x.dtype for x in inputs]
    errors = [error_of(*pair) for pair in zip(found, wanted, strict=True)]
    assert errors[1] < 0.01 and max(errors) < 2, errors


for scheme in "ring", "all_to_all":
    for name in VARIANTS:
        for packed in False, True:
            title = f"{scheme}, {name}, {'documents' if packed else 'dense'}"
            CHECKS[title] = functools.partial(compare, name, packed, scheme=scheme)
    CHECKS[f"{scheme}, fewer queries than keys"] = functools.partial(
        compare, "sinks", False, 24, scheme=scheme
    )
    CHECKS[f"{scheme}, in the simulator"] = functools.partial(
        compare, "sinks", True, scheme=scheme, backend="simulator"
    )


SPEC = """
fn is_near(q, k, width) {{ return abs(q.pos - k.pos) < width }}
attention variant<H = 24>(
    q: {storage} bf16[H, 16], k: {storage} bf16[H // 2, 16], v: {storage} bf16[H // 2, 16],
    gains: f32[batch, H // 2], bias: f32[q.len, k.len], sinks: f32[H], seed: i64, window: i32 = 3,
) -> bf16 {{
  keep    is_near(q, k, window) or k.pos == k.len - 2  # keep }} output
  score   dot(q, k) * gains[request, k.head] / 4 + bias[q.row, k.pos] + (q.start + q.len) % 3
  weights softmax(dropout = 0.25, seed = seed, sink = sinks[q.head] - 1)
  {output}
}}"""


def compare_compiled(packed, output="", **options):
    """With the spec on one process. Dropout takes the same pairs."""
    kernel = treadle.compile(SPEC.format(storage="ragged" if packed else "dense", output=output))
    lead, queries = ([], LENGTH) if packed else ([2], 48)
    inputs = [randn(*lead, queries, 24, 16), *[randn(*lead, LENGTH, 12, 16) for _ in "kv"]]
    inputs += [torch.rand(len(DOCUMENTS) if packed else 2, 12), torch.randn(queries, LENGTH)]
    inputs.append(torch.randn(24))
    starts, used = oracle.starts(DOCUMENTS), sum(DOCUMENTS) if packed else None
    seeds = [randn(*lead, queries, 24, 16)[:used], randn(*lead, queries, 24)[:used]]
    numbers = {"seed": 2**40 + 1, "window": 14}
    numbers |= {"q_starts": starts, "kv_starts": starts} if packed else {}

    def sharded(q, k, v, gains, bias, sinks):
        shards = [shard(x, dim=-3) for x in (q, k, v)]
        arguments = {"gains": gains, "bias": bias, "sinks": sinks, **numbers}
        results = attention(*shards, kernel=kernel, return_lse=True, **arguments, **options)
        return [gather(x, dim=len(lead))[:used] for x in results]

    def alone(*tensors):
        return [x[:used] for x in kernel(*tensors, **numbers, lse=True)]

    pairs = zip(both_passes(sharded, inputs, seeds), both_passes(alone, inputs, seeds), strict=True)
    errors = [error_of(*pair) for pair in pairs]
    assert errors[1] < 0.01 and max(errors) < 2, errors


for scheme in "ring", "all_to_all":
    for packed in False, True:
        title = f"{scheme}, a compiled spec, {'documents' if packed else 'dense'}"
        CHECKS[title] = functools.partial(compare_compiled, packed, scheme=scheme)


@check
def an_output_clause_needs_all_to_all():
    compare_compiled(False, "output tanh(out) * (1 + q.head)")
    with pytest.raises(treadle.UnsupportedError, match="the spec has an 'output' clause"):
        compare_compiled(False, "output tanh(out)", scheme="ring")


@check
def errors_are_those_of_one_process():
    """Grouped heads that divide among no ranks, and V of another dim."""
    inputs = randn(1, 240, 2, 32), randn(1, 240, 1, 32), randn(1, 240, 1, 16)
    seeds = randn(1, 240, 2, 16), randn(1, 240, 2)
    options = {"causal": True, "return_lse": True, "backend": "simulator"}

    def sharded(*tensors):
        return [*map(gather, attention(*map(shard, tensors), free_sms=1, **options))]

    exact = functools.partial(oracle.dense, keep=oracle.causal)
    wanted = both_passes(exact, [x.double() for x in inputs], seeds)
    alone = both_passes(functools.partial(treadle.attention, **options), inputs, seeds)
    found = both_passes(sharded, inputs, seeds)
    for n in 0, 2, 3, 4:
        assert error_of(found[n], wanted[n]) <= 1.02 * error_of(alone[n], wanted[n]), n


@check
def eight_bit_products_have_no_gradient():
    q = randn(1, 24, HEADS, 16)
    part, options = shard(q), {"causal": True, "precision": "8bit"}
    for scheme in "ring", "all_to_all":
        out = attention(part, part, part, scheme=scheme, **options)
        assert error_of(gather(out), treadle.attention(q, q, q, **options)) < 1
    with pytest.raises(treadle.Error, match="8bit"):
        attention(part.requires_grad_(), part, part, **options)


@check
def only_some_gradients():
    q, k, v, sinks = *[randn(1, 24, 2, 16) for _ in range(3)], torch.randn(2)
    for x in v, sinks:
        x.requires_grad_()
        out = attention(*map(shard, (q, k, v)), sinks=sinks, scheme="ring")
        whole = treadle.attention(q, k, v, sinks=sinks)
        found, wanted = (torch.autograd.grad(y.sum(), x)[0] for y in (out, whole))
        assert error_of(found, wanted) < 2
        x.requires_grad_(False)


def received(**keywords):
    """The rank that each chunk of K came from, or None if the call used no ring."""
    q = randn(1, 16, HEADS, 16)
    q = q[0] if "q_starts" in keywords else q
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches:
        attention(q, q, q, **keywords)
    operations = [x for call in batches.call_args_list for x in call.args[0]]
    return sorted(x.peer for x in operations if x.op is dist.irecv)[::2]


@check
def only_keys_that_are_seen_travel():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    assert received(causal=True, window=9) == [n for n in (rank - 1, rank + 1) if 0 <= n < ranks]
    assert received(causal=True, window=1) == []
    earlier, later = [*range(rank)], [*range(rank + 1, ranks)]
    assert received(causal=True, scheme="ring") == sorted(earlier + later * 2)
    starts = torch.arange(0, 16 * ranks + 1, 8)
    assert received(q_starts=starts, kv_starts=starts) == []


@check
def any_mask_decides_what_travels():
    window = received(causal=True, window=9, scheme="ring")
    assert received(mask_mod=lambda b, h, i, j: (j <= i) & (i - j < 9), scheme="ring") == window
    heads = f"bf16[{HEADS}, 16]"
    kernel = treadle.compile(
        f"attention a(q: {heads}, k: {heads}, v: {heads}, last: i32, width: f32 = 9) -> bf16 "
        "{ keep 0 <= q.pos - k.pos < select(q.head == last, width, 1) }"
    )
    assert received(kernel=kernel, last=HEADS - 1, scheme="ring") == window
    assert received(kernel=kernel, last=HEADS - 1, width=1) == []

    ids = torch.arange(16 * dist.get_world_size()) // 8
    assert received(mask_mod=lambda b, h, i, j: ids[i] == ids[j]) == []
    ids.zero_()
    everything = received(scheme="ring")
    assert received(mask_mod=lambda b, h, i, j: ids[i] == ids[j], scheme="ring") == everything
    assert received(mask_mod=lambda b, h, i, j, x=ids + 0.5: x[j] > 1, scheme="ring") == everything
    ids[0] = dist.get_rank()
    with pytest.raises(treadle.ArgumentError, match="what the tables of integers hold"):
        received(mask_mod=lambda b, h, i, j: ids[i] == ids[j])


@check
def the_default_moves_fewer_bytes():
    assert (received() == []) == (dist.get_world_size() > 2)


@check
def a_shard_has_an_early_and_a_late_chunk():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole = torch.arange(2 * ranks)
    assert shard(whole, dim=0).tolist() == [rank, 2 * ranks - 1 - rank]
    assert gather(shard(whole[None])).equal(whole[None])


@check
def a_group_of_some_ranks():
    q, last = randn(1, 8, 2, 16), dist.get_world_size() - 1
    for members in [last], [0, last]:
        group = dist.new_group(members)
        if dist.get_rank() not in members:
            with pytest.raises(treadle.ArgumentError, match="not in 'group'"):
                shard(q, group=group)
            continue
        part = shard(q, group=group)
        for scheme in "ring", None:
            out = attention(part, part, part, causal=True, group=group, scheme=scheme)
            assert error_of(gather(out, group=group), treadle.attention(q, q, q, causal=True)) < 1


@check
def the_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/long_context.py"))
    losses = example["train"](torch.device("cpu"), 96, 25)
    assert losses[-1] < losses[0] - 0.5, losses


@check
def in_a_compiled_and_checkpointed_layer():
    def layer(x):
        return attention(x * 2, x, x, causal=True, scheme="ring") + x

    x = shard(randn(1, 24, 2, 16)).requires_grad_()
    compiled = torch.compile(layer, backend="aot_eager")
    outs = layer(x), compiled(x), checkpoint(layer, x, use_reentrant=False)
    first, *others = (torch.autograd.grad(out.square().sum(), x)[0] for out in outs)
    assert all(error_of(other, first) < 2 for other in others)


@check
def every_rank_raises():
    is_odd, q = dist.get_rank() == 1, randn(1, 4, 2, 16)
    usual = {"q": q, "k": q, "v": q}
    head = "attention a(q: bf16[2, 16], k: bf16[2, 16], v: bf16[2, 16]) -> bf16"
    small, listed = (treadle.compile(head + body) for body in ("{}", "{ keys n for n < 2 }"))
    cases = [
        ({"causal": True}, "disagree about 'causal'"),
        ({"q": q[:, :2]}, "disagree about the shape of 'q'"),
        ({"v": q.clone().requires_grad_()}, "whether 'v' needs a gradient"),
        ({"mask_mod": lambda b, h, i, j: i > j}, "disagree about 'score_mod' or 'mask_mod'"),
        ({"mask_mod": lambda b, h, i, j: i if j else j}, "cannot trace this"),
        ({"q": q[:, :3]}, "two equal chunks"),
        ({"k": q[..., :8]}, "dim"),
        ({"v": q[:, :2]}, "'v'"),
        ({"q": None}, "'q' must be a plain PyTorch tensor"),
        ({"kv_lens": torch.ones(1)}, "does not take 'kv_lens'"),
        ({"bias": torch.zeros(4, 4)}, "every rank passes it whole"),
        ({"window": 0}, "'window' must be positive"),
        ({"precision": "8bit"}, "disagree about 'precision'"),
        ({"precision": "4bit"}, "'precision' must be"),
        ({"kernel": small, "precision": "8bit"}, "precision"),
        ({"kernel": small}, "disagree about"),
        ({"kernel": small, "causal": True}, "causal"),
        ({"kernel": small, "v": q[..., :8]}, "'v'"),
        ({"kernel": listed}, "lists of keys"),
        ({"kernel": "text"}, "'kernel' must come from treadle.compile"),
        ({"scheme": "tree"}, "'scheme' must be"),
    ]
    for change, message in cases:
        with pytest.raises(treadle.Error, match=message):
            attention(**usual | (change if is_odd else {}))
    with pytest.raises(treadle.ArgumentError, match="pad it to a multiple"):
        shard(torch.zeros(1, 25 if is_odd else 24))
    with pytest.raises(treadle.ArgumentError, match="which function to call"):
        (gather if is_odd else shard)(torch.zeros(1, 24))
    assert attention(**usual).isfinite().all()


if __name__ == "__main__":
    main(CHECKS)
