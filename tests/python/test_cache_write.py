"""The cache write, alone and fused with the norm and RoPE."""

import pytest
import torch

import oracle
import treadle
from oracle import assert_close, ints, randn

E4M3 = torch.float8_e4m3fn
SLOTS = [17, 3, -1, 40, 48, 0]  # The third and the fifth lie outside 3 pages of 16.


def written(rows, cache):
    """What a cache of sevens holds after the write."""
    expected = torch.full((48, *rows.shape[1:]), 7.0, dtype=torch.float64)
    for row, slot in zip(rows, SLOTS, strict=True):
        if 0 <= slot < 48:
            expected[slot] = row
    return expected.view(cache.shape)


def sevens(*shape, dtype=torch.bfloat16):
    return torch.full(shape, 7.0).to(dtype)


def test_both_halves_of_one_cache_with_heads_first(backend):
    for _ in range(2):  # The second call is a warm one.
        k, v = randn(6, 2, 64), randn(6, 2, 32)
        keys, values = sevens(3, 2, 16, 96).transpose(1, 2).split([64, 32], -1)
        assert treadle.write_cache(k, v, keys, values, ints(SLOTS), backend=backend) is None
        assert keys.double().equal(written(k, keys))
        assert values.double().equal(written(v, values))


def test_dense_keys_with_no_values(backend):
    k, keys = randn(2, 3, 1, 576), sevens(3, 16, 1, 576)
    treadle.write_cache(k, None, keys, None, torch.tensor(SLOTS).view(2, 3), backend=backend)
    assert keys.double().equal(written(k.flatten(0, 1), keys))


@pytest.mark.parametrize("scale", [0.25, [0.25], [0.25, 2**-9]], ids=str)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_scales_divide_and_stores_saturate(backend, scale, as_tensor):
    k, v = randn(2, 6, 2, 64)
    keys, values = sevens(2, 3, 16, 2, 64, dtype=E4M3)
    given = torch.tensor(scale) if as_tensor or isinstance(scale, list) else scale
    treadle.write_cache(k, v, keys, values, ints(SLOTS), k_scale=given, v_scale=4, backend=backend)
    stored = (k.float() / torch.tensor(scale).view(-1, 1)).clamp(-448, 448).to(E4M3)
    assert keys.double().equal(written(stored.double(), keys))
    assert values.double().equal(written((v.float() / 4).to(E4M3).double(), values))


def normed(x, weights):
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], weights.double(), 1e-2)


@pytest.mark.parametrize("inplace", [False, True])
def test_norm_rope_and_write_in_one_launch(backend, inplace):
    q, k, v = randn(6, 8, 64).split([4, 2, 2], 1)
    positions, (q_norm, k_norm) = torch.randint(9000, (6,)), randn(2, 64)
    keys, values = sevens(2, 3, 16, 2, 64)
    angles = positions, oracle.frequencies(32, 5e5), True
    expected = [oracle.rope(normed(x, w), *angles) for x, w in ((q, q_norm), (k, k_norm))]
    k_before = k.clone()
    found = treadle.rope_and_write_cache(
        *(q, k, v, positions, keys, values, ints(SLOTS)),
        q_norm=q_norm,
        k_norm=k_norm,
        norm_eps=1e-2,
        inplace=inplace,
        theta=5e5,
        rotary_dim=32,
        interleaved=True,
        backend=backend,
    )
    assert (found is q) == inplace
    assert k.equal(k_before)
    assert_close(found, expected[0])
    assert_close(keys, written(expected[1], keys))
    assert values.double().equal(written(v, values))


def test_a_models_scaling_with_everything_in_fp8(backend):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    (q, k, v), positions = randn(3, 6, 2, 64), torch.randint(2000, (6,))
    keys, values = sevens(2, 3, 16, 2, 64, dtype=E4M3)
    found = treadle.rope_and_write_cache(
        *(q, k, v, positions, keys, values, ints(SLOTS)),
        q_scale=0.5,
        k_scale=torch.tensor(0.25),
        q_dtype=E4M3,
        scaling=scaling,
        backend=backend,
    )
    expected = treadle.rope(q.float(), k.float(), positions, scaling=scaling)
    assert found.dtype == E4M3
    assert_close(found, expected[0].double() / 0.5)
    assert_close(keys, written(expected[1].double() / 0.25, keys))


def test_under_torch_compile(device):
    slots = ints(SLOTS)

    def step(q, k, v, cache):
        keys, values = cache.unbind()
        treadle.write_cache(v, k, keys, values, slots - 1)
        return treadle.rope_and_write_cache(q, k, v, slots, keys, values, slots)

    rows, (eager, compiled) = randn(3, 6, 2, 64), sevens(2, 2, 3, 16, 2, 64).unbind()
    compiled = compiled.clone()
    found = torch.compile(step, fullgraph=True, backend="aot_eager")(*rows, compiled)
    assert found.equal(step(*rows, eager))
    assert compiled.equal(eager)


def test_bad_arguments_are_named_and_nothing_is_written():
    k, keys, slots = randn(6, 2, 64), sevens(3, 16, 2, 64), ints(SLOTS)
    other = keys.clone()
    cases = [
        ((k, k, keys, None, slots), {}, "'v' and 'v_cache' go together"),
        ((k, None, keys, None, slots), {"v_scale": 2.0}, "a scale for v, but no v"),
        ((k, k, keys, keys, slots), {}, "'[kv]_cache'.*'[kv]_cache'"),
        ((k, k, keys, other, slots[:5]), {}, "'slots'"),
        ((k, k, keys, other[:, :, :1], slots), {}, "'v_cache'"),
        ((k, k, keys[0], other, slots), {}, r"'k_cache' must be \[pages, page_size"),
        ((k, k, keys, other, slots), {"k_scale": torch.ones(3)}, "'k_scale'"),
        ((k, k, keys, other, slots), {"k_scale": "1"}, "'k_scale' must be a number"),
    ]
    for arguments, keywords, message in cases:
        with pytest.raises(treadle.ArgumentError, match=message):
            treadle.write_cache(*arguments, **keywords)
    with pytest.raises(treadle.ArgumentError, match="cannot be overwritten with e4m3"):
        treadle.rope_and_write_cache(k, k, k, slots, keys, other, slots, q_dtype=E4M3, inplace=True)
    assert (keys == 7).all()
