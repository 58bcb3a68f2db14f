import math

import pytest
import torch

import oracle
import treadle
from oracle import assert_close, causal, randn
from treadle.compat.xformers import attn_bias as masks
from treadle.compat.xformers import memory_efficient_attention


def test_layouts_and_heads_repeated_by_stride(device):
    q, k, v = randn(2, 9, 2, 3, 32), randn(2, 12, 2, 1, 32), randn(2, 12, 2, 1, 48)
    bias = randn(2, 2, 3, 9, 12)
    expected, _ = oracle.dense(
        *(x.flatten(2, 3) for x in (q, k, v)),
        score=lambda s, b, h, i, j: s + bias[b].flatten(0, 1),
        scale=0.3,
    )
    expected = expected.unflatten(2, (2, 3))
    k, v = (x.expand(-1, -1, -1, 3, -1) for x in (k, v))
    for tensors in (q, k, v), (q, k.contiguous(), v):
        assert_close(memory_efficient_attention(*tensors, bias, scale=0.3), expected)
    for heads in (1,), (1, 2):
        part = [x[:, :, *heads] for x in (q, k, v)]
        out = memory_efficient_attention(*part, bias[:, *heads], 0.0, 0.3, op=object())
        assert_close(out, expected[:, :, *heads])


def test_dense_masks(backend):
    q, k, v, bias = (
        randn(2, 20, 2, 64),
        randn(2, 30, 2, 64),
        randn(2, 30, 2, 64),
        randn(2, 2, 20, 30),
    )
    top_left = {"keep": lambda b, h, i, j: j <= i - 10}
    for mask, variant in [
        (masks.LowerTriangularMask(), top_left),
        (
            masks.LowerTriangularMaskWithTensorBias(bias),
            {**top_left, "score": lambda s, b, h, i, j: s + bias[b]},
        ),
        (masks.LowerTriangularFromBottomRightMask(), {"keep": causal}),
        (
            masks.LowerTriangularFromBottomRightLocalAttentionMask(4),
            {"keep": lambda b, h, i, j: (j <= i) & (j > i - 4)},
        ),
    ]:
        assert_close(memory_efficient_attention(q, k, v, mask), oracle.dense(q, k, v, **variant)[0])


def test_block_diagonal_masks(backend):
    q_lens, kv_lens = [3, 20, 1], [7, 25, 9]
    qs, ks, vs = (oracle.requests(lengths, 2, 64) for lengths in (q_lens, kv_lens, kv_lens))
    for kind, keep in [
        (masks.BlockDiagonalMask, None),
        (masks.BlockDiagonalCausalMask, lambda b, h, i, j: j <= i - kv_lens[b] + q_lens[b]),
        (masks.BlockDiagonalCausalFromBottomRightMask, causal),
    ]:
        tensors = (torch.cat(x)[None] for x in (qs, ks, vs))
        out = memory_efficient_attention(*tensors, kind.from_seqlens(q_lens, kv_lens))
        assert_close(out[0], oracle.packed(qs, ks, vs, keep=keep)[0])


def check_padded_and_paged(batch, q_len, padding, page_size, is_causal):
    kv_lens = torch.randint(q_len, padding + 1, (batch,)).tolist()
    qs = oracle.requests([q_len] * batch, 8, 128)
    ks, vs = (oracle.requests(kv_lens, 1, 128) for _ in "kv")
    expected, _ = oracle.packed(qs, ks, vs, keep=causal if is_causal else None)

    def check(mask, *caches):
        k, v = (x.flatten(0, 1)[None].expand(-1, -1, 8, -1) for x in caches)
        assert_close(memory_efficient_attention(torch.cat(qs)[None], k, v, mask)[0], expected)

    def padded(rows):
        pad = torch.nn.functional.pad
        return torch.stack(
            [pad(x, (0, 0, 0, 0, 0, padding - len(x)), value=math.nan) for x in rows]
        )

    name = f"BlockDiagonal{'CausalWithOffset' * is_causal}PaddedKeysMask"
    mask = getattr(masks, name).from_seqlens([q_len] * batch, padding, kv_lens)
    check(mask, padded(ks), padded(vs))
    paged_type = getattr(masks, f"Paged{name}")
    k, v, table = oracle.paginate(ks, vs, page_size)
    check(mask.make_paged(table, page_size, paged_type), k, v)
    k, v, table = oracle.paginate(ks, vs, page_size)
    check(paged_type.from_seqlens([q_len] * batch, kv_lens, table, page_size), k, v)


@pytest.mark.memcheck
@pytest.mark.parametrize("is_causal", [False, True])
def test_padded_and_paged_keys(backend, is_causal):
    check_padded_and_paged(3, 2, 100, 64, is_causal)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [64, 128, 256])
def test_decode_in_use(page_size):
    for batch in 1, 5, 128:
        check_padded_and_paged(batch, 1, 4096, page_size, is_causal=True)


def test_bad_arguments():
    x = randn(1, 8, 2, 16)
    with pytest.raises(treadle.UnsupportedError, match=r"'p' is 0\.1"):
        memory_efficient_attention(x, x, x, p=0.1)
    with pytest.raises(treadle.ArgumentError, match="'attn_bias' must have shape"):
        memory_efficient_attention(x, x, x, randn(1, 2, 8, 7))
    with pytest.raises(treadle.ArgumentError, match=r"not .*\.Custom"):
        memory_efficient_attention(x, x, x, type("Custom", (masks.AttentionBias,), {})())
    with pytest.raises(treadle.ArgumentError, match="'key' has 8 tokens"):
        memory_efficient_attention(x, x, x, masks.BlockDiagonalMask.from_seqlens([8], [9]))
    with pytest.raises(treadle.ArgumentError, match="'kv_seqlen' must hold lengths from 0 to 4"):
        masks.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5])
