"""Caches with steps, of int4, and DeepSeek's token: written, and then read."""

import math

import pytest
import torch

import oracle
import treadle
from oracle import assert_close, ints, randn

E4M3 = torch.float8_e4m3fn
PAGES = [2, 0]
SLOTS = [*range(32, 48), *range(5)]


def meaning(stored, steps):
    if stored.dtype == torch.uint8:
        nibbles = torch.stack((stored % 16, stored // 16), -1).flatten(-2).double()
        stored = nibbles - 16 * (nibbles > 7)
    steps = steps.reshape(*stored.shape[:-1], -1)
    return stored.double() * steps.repeat_interleave(stored.shape[-1] // steps.shape[-1], -1)


def live(pages):
    return pages.flatten(0, 1)[SLOTS]


def empty_cache(dtype, *groups):
    """K, V and the keywords for their steps, which are NaN where nothing is written."""
    k, v = torch.zeros(2, 3, 16, 2, 32 if dtype == torch.uint8 else 64).to(dtype)
    k_steps, v_steps = torch.full((2, 3, 16, 2, *groups), math.nan)
    return k, v, {"k_steps": k_steps, "v_steps": v_steps}


def paging():
    return {"page_table": ints([PAGES]), "kv_lens": ints([len(SLOTS)])}


@pytest.mark.parametrize(
    ("dtype", "groups", "half_step"),
    [(torch.int8, (), 0.5 / 127), (E4M3, (1,), 16 / 448), (torch.uint8, (2,), 0.5 / 7.5)],
    ids=["int8", "e4m3", "int4"],
)
def test_attention_reads_what_write_cache_stored(backend, dtype, groups, half_step):
    for _ in range(2):  # The second calls are warm ones.
        q, rows = randn(1, 1, 4, 64), randn(2, len(SLOTS), 2, 64)
        rows *= 0.25 + torch.rand(2, len(SLOTS), 2, 1)
        rows[:, 3] = 0
        k, v, steps = empty_cache(dtype, *groups)
        treadle.write_cache(*rows, k, v, ints(SLOTS), **steps, backend=backend)
        stored = torch.stack([live(meaning(*x)) for x in zip((k, v), steps.values(), strict=True)])
        by_group = (x.unflatten(-1, (*groups, -1)).abs() for x in (stored - rows, rows.double()))
        error, size = (x.amax(-1) for x in by_group)
        assert (error <= 1.0001 * half_step * size).all()
        out = treadle.attention(q, k, v, **steps, **paging())
        assert_close(out[0], oracle.attention(q[0], *stored)[0])


def test_deepseeks_token_is_three_views_of_one_buffer(backend):
    tokens = torch.full((3, 16, 1, 656), 255, dtype=torch.uint8)
    k, steps, rest = tokens.split([512, 16, 128], -1)
    k, steps, rest = k.view(E4M3), steps.view(torch.float32), rest.view(torch.bfloat16)
    q, rows = randn(1, 16, 576), randn(len(SLOTS), 1, 576)
    treadle.write_cache(
        rows, None, k, None, ints(SLOTS), k_steps=steps, k_rest=rest, backend=backend
    )
    largest = rows[..., :512].float().unflatten(-1, (4, 128)).abs().amax(-1)
    assert torch.allclose(live(steps), largest / 448)
    assert live(rest).equal(rows[..., 512:])

    cache = {"k_steps": steps, "v_steps": steps, "k_rest": rest, "indices": ints([SLOTS])}
    assert "v: k[:512]" in treadle.spec_of(treadle.attention, q, k, k, **cache)
    latent = live(meaning(k, steps))
    expected = oracle.attention(q, torch.cat((latent, live(rest)), -1), latent)[0]
    assert_close(treadle.attention(q, k, k, **cache), expected)


def test_a_view_of_k_has_its_own_steps_or_none():
    q, k = randn(1, 1, 2, 64), torch.randint(-9, 9, (1, 7, 1, 64), dtype=torch.int8)
    steps, others = torch.rand(2, 1, 7, 1) / 4
    v = k[..., :32]
    for v_steps in None, steps, others:
        values = v if v_steps is None else meaning(v, v_steps)
        out = treadle.attention(q, k, v, k_steps=steps, v_steps=v_steps)
        assert_close(out, oracle.dense(q, meaning(k, steps), values)[0])


def test_rope_and_write_cache_finds_the_steps_of_the_rotated_keys():
    q, k, v = randn(3, len(SLOTS), 2, 64)
    positions = torch.arange(len(SLOTS))
    keys, values, steps = empty_cache(torch.int8)
    treadle.rope_and_write_cache(q, k, v, positions, keys, values, ints(SLOTS), **steps)
    rotated = treadle.rope(q.float(), k.float(), positions)[1]
    assert torch.allclose(live(steps["k_steps"]), rotated.abs().amax(-1) / 127)
    assert torch.allclose(live(meaning(keys, steps["k_steps"])).float(), rotated, atol=0.02)


def test_int4_under_torch_compile_and_as_a_spec():
    q, rows = randn(1, 1, 4, 64), randn(2, len(SLOTS), 2, 64)
    k, v, steps = empty_cache(torch.uint8, 2)

    def step(q, rows):
        treadle.write_cache(*rows, k, v, ints(SLOTS), **steps)
        return treadle.attention(q, k, v, **steps, **paging())

    out = torch.compile(step, fullgraph=True, backend="aot_eager")(q, rows)
    assert out.equal(step(q, rows))
    cache = {"kv_dtype": torch.uint8, "kv_layout": "paged", "k_steps": 2, "v_steps": 2}
    kernel = treadle.AttentionSpec(heads=4, kv_heads=2, dim=64, **cache).compile()
    assert out.equal(kernel(q, k, v, **steps, **paging()))


def test_what_is_refused():
    q, rows = randn(1, 1, 4, 64), randn(2, len(SLOTS), 2, 64)
    k, v, steps = empty_cache(torch.uint8)
    with pytest.raises(treadle.ArgumentError, match="'k' holds u8"):
        treadle.attention(q, k, v, **paging())
    with pytest.raises(treadle.ArgumentError, match="'v_steps'"):
        treadle.attention(q, k, v, **steps | {"v_steps": steps["v_steps"][1:]}, **paging())
    with pytest.raises(treadle.Error, match="no gradient through 'k_steps'"):
        treadle.attention(q.requires_grad_(), k[:1], v[:1], **{n: x[:1] for n, x in steps.items()})
    with pytest.raises(treadle.ArgumentError, match="bf16, which takes no 'k_steps'"):
        treadle.write_cache(*rows, *empty_cache(torch.bfloat16)[:2], ints(SLOTS), **steps)
    with pytest.raises(treadle.ArgumentError, match="'k_steps' has 3 groups"):
        treadle.write_cache(*rows, k, v, ints(SLOTS), **empty_cache(torch.uint8, 3)[2])
