"""FlashAttention-3's interface, called as its users, vLLM and SGLang call it."""

import pytest
import torch

import oracle
import treadle
from oracle import assert_close, assert_within, causal, ints, randn, starts
from treadle.compat import flash_attn_3 as fa3

E4M3 = torch.float8_e4m3fn


def test_chunks_windows_caps_and_the_lse(backend):
    q, (k, v) = randn(2, 30, 4, 64), randn(2, 2, 45, 2, 64)
    out, lse = fa3.flash_attn_func(
        q, k, v, 0.2, window_size=(9, 3), attention_chunk=16, softcap=5.0, return_attn_probs=True
    )
    expected = oracle.dense(
        *(q, k, v),
        keep=lambda b, h, i, j: (i - j <= 9) & (j - i <= 3) & (i // 16 == j // 16),
        score=lambda s, b, h, i, j: 5 * (s / 5).tanh(),
        scale=0.2,
    )
    assert_close(out, expected[0])
    assert lse.is_contiguous()
    assert_within(lse.mT, expected[1], 2e-3)


def test_fp8_with_a_descale_for_each_request_and_kv_head(backend):
    q, k, v = (randn(2, 20, heads, 64).to(E4M3) for heads in (4, 2, 2))
    scales = dict(zip(("q_descale", "k_descale", "v_descale"), torch.rand(3, 2, 2), strict=True))
    out = fa3.flash_attn_func(q, k, v, causal=True, **scales)
    real = [
        x.double() * scale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, scale in zip((q, k, v), scales.values(), strict=True)
    ]
    assert out.dtype == torch.bfloat16
    assert_close(out, oracle.dense(*real, keep=causal)[0])


def test_gradients_through_packed_heads_and_the_lse(backend):
    qkv = randn(2, 20, 8, 32).requires_grad_()
    wide = qkv.detach().double().requires_grad_()
    out, lse = fa3.flash_attn_qkvpacked_func(qkv, None, True, num_heads_q=4, return_attn_probs=True)
    expected = oracle.dense(*wide.split([4, 2, 2], 2), keep=causal)
    (out.float().square().sum() + lse[:, 1].sum()).backward()
    (expected[0].square().sum() + expected[1][..., 1].sum()).backward()
    assert (qkv.grad - wide.grad).norm() < 0.02 * wide.grad.norm()


def test_tokens_in_use(backend):
    q, (k, v) = randn(20, 2, 64), randn(2, 30, 2, 64)
    used = {"seqused_q": ints([3, 8]), "seqused_k": ints([12, 5])}
    out = fa3.flash_attn_varlen_func(q, k, v, starts([10, 10]), starts([20, 10]), 10, 20, **used)
    expected = oracle.packed((q[:3], q[10:18]), (k[:12], k[20:25]), (v[:12], v[20:25]))[0]
    assert_close(torch.cat([out[:3], out[10:18]]), expected)


def test_as_vllm_calls_it(backend):
    qs, (ks, vs) = oracle.requests([1, 20], 4, 64), (oracle.requests([40, 25], 2, 64) for _ in "kv")
    keys, values, table = oracle.paginate(ks, vs, 16)
    lengths, sinks, out = ints([40, 25]), randn(4), randn(21, 4, 64)
    metadata = fa3.get_scheduler_metadata(2, 20, 40, 4, 2, 64, lengths, page_size=16, causal=True)
    for _ in range(2):  # The second call is a warm one.
        found, lse = fa3.flash_attn_varlen_func(
            q=torch.cat(qs),
            k=keys,
            v=values,
            out=out.zero_(),
            s_aux=sinks,
            cu_seqlens_q=starts([1, 20]),
            max_seqlen_q=20,
            max_seqlen_k=40,
            seqused_k=lengths,
            block_table=table,
            softmax_scale=0.1,
            causal=True,
            alibi_slopes=None,
            window_size=[15, 0],
            softcap=0,
            num_splits=0,
            scheduler_metadata=metadata,
            fa_version=3,
            return_softmax_lse=True,
            k_descale=torch.ones(()).expand(2, 2),
            dynamic_causal=None,
            cp_world_size=1,
        )
        expected = oracle.packed(
            qs, ks, vs, keep=lambda b, h, i, j: (j <= i) & (i - j <= 15), scale=0.1, sinks=sinks
        )
        assert found is out
        assert_close(out, expected[0])
        assert_within(lse.T, expected[1], 1e-3)


@pytest.mark.parametrize("one_cache", [True, False])
def test_mla_as_sglang_calls_it(backend, one_cache):
    qs, ks = oracle.requests([1, 3], 4, 576), oracle.requests([40, 25], 1, 576)
    cache, _, table = oracle.paginate(ks, ks, 1)
    latent, rotated = (x if one_cache else x.clone() for x in cache.split([512, 64], -1))
    qv, q = torch.cat(qs).split([512, 64], -1)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q=q,
        k_cache=rotated,
        v_cache=latent,
        qv=qv,
        page_table=table,
        cache_seqlens=ints([40, 25]),
        cu_seqlens_q=starts([1, 3]),
        max_seqlen_q=3,
        cu_seqlens_k_new=starts([40, 25]),
        causal=True,
        return_softmax_lse=True,
        ver=3,
        sinks=None,
        attention_chunk=None,
        only_qv=False,
    )
    expected = oracle.packed(qs, ks, [k[..., :512] for k in ks], keep=causal)
    assert_close(out, expected[0])
    assert_within(lse.T, expected[1], 1e-3)


@pytest.mark.parametrize("dim", [64, 32])
def test_qv_is_copied_only_for_gradients_or_an_odd_dim(dim):
    q, k = randn(2, 5, 2, dim + 32), randn(2, 9, 1, dim + 32)
    qv, rest = (x.clone() for x in q.split([dim, 32], -1))
    v, rotated = k.split([dim, 32], -1)
    expected = oracle.dense(q, k, v)[0]
    for _ in range(2):  # The second call is a replay.
        assert_close(fa3.flash_attn_func(rest, rotated, v, qv=qv), expected)
    spec = treadle.spec_of(fa3.flash_attn_func, rest, rotated, v, qv=qv)
    assert ("q_rest" in spec) == (dim == 64)
    out = fa3.flash_attn_func(rest, rotated, v, qv=qv.requires_grad_())
    assert_close(out, expected)
    assert torch.autograd.grad(out.sum(), qv)[0].any()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("paged", [False, True])
def test_appending_with_rotation(backend, packed, paged):
    new, before, first = [2, 5] if packed else [3, 3], [30, 7], [100, 9]
    qs, ks, vs = (oracle.requests(new, 2, 64) for _ in "qkv")
    k_cache, v_cache = randn(2, 3, 48, 2, 64)
    old = [[x[2 - b, :n].clone() for b, n in enumerate(before)] for x in (k_cache, v_cache)]
    f = oracle.frequencies(32)
    angles = torch.arange(128)[:, None] * f
    options = {"cache_batch_idx": ints([2, 1])}
    if paged:
        k_cache, v_cache = (x.view(9, 16, 2, 64) for x in (k_cache, v_cache))
        options = {"page_table": ints([[6, 7, 8], [3, 4, 5]])}
    if packed:
        options |= {"cu_seqlens_q": starts(new), "cu_seqlens_k_new": starts(new), "max_seqlen_q": 5}
    q, k, v = ((torch.cat if packed else torch.stack)(x) for x in (qs, ks, vs))
    out = fa3.flash_attn_with_kvcache(
        *(
            q,
            k_cache,
            v_cache,
            k,
            v,
            None,
            angles.cos().float(),
            angles.sin().float(),
            ints(before),
        ),
        rotary_seqlens=ints(first),
        causal=True,
        **options,
    )
    qs, ks = (
        [
            oracle.rope(x, torch.arange(len(x)) + at, f, True).bfloat16()
            for x, at in zip(rows, first, strict=True)
        ]
        for rows in (qs, ks)
    )
    ks, vs = ([*map(torch.cat, zip(a, b, strict=True))] for a, b in zip(old, (ks, vs), strict=True))
    assert_close(out.view(-1, 2, 64), oracle.packed(qs, ks, vs, keep=causal)[0])
    assert v_cache.view(3, 48, 2, 64)[1, : len(vs[1])].equal(vs[1])


def test_chunks_count_from_the_end_of_the_left_padding(backend):
    q, (k, v) = randn(1, 9, 2, 64), randn(2, 1, 40, 2, 64)
    out = fa3.flash_attn_with_kvcache(q, k, v, cache_leftpad=ints([5]), attention_chunk=10)
    expected = oracle.dense(q, k[:, 5:], v[:, 5:], keep=lambda b, h, i, j: i // 10 == j // 10)
    assert_close(out, expected[0])


def test_combining_splits(device):
    q, (k, v) = randn(2, 5, 2, 64), randn(2, 2, 20, 2, 64)
    parts = [oracle.dense(q, k[:, s], v[:, s]) for s in (slice(7), slice(7, None))]
    outs, lses = (torch.stack(x).float() for x in zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)
    assert_close(out, oracle.dense(q, k, v)[0])
    assert_within(lse, oracle.dense(q, k, v)[1], 1e-4)


def test_what_is_not_supported_is_named_before_the_cache_changes():
    q, cache = randn(1, 2, 2, 64), randn(1, 9, 2, 64)
    before = cache.clone()
    appending = q, cache, cache.clone(), q, q, None, None, None, 3
    cases = [
        ({"cp_world_size": 2}, treadle.UnsupportedError, "'cp_world_size' is set"),
        ({"score_mod": abs}, treadle.UnsupportedError, "'score_mod' is set"),
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        ({"sinks": randn(2), "s_aux": randn(2)}, treadle.ArgumentError, "another name for 'sinks'"),
        ({"sinks": randn(3)}, treadle.ArgumentError, "'sinks'"),
        ({"k_descale": torch.ones(1, 3)}, treadle.ArgumentError, "'k_descale' must have shape"),
        ({"page_table": ints([[0], [0]])}, treadle.ArgumentError, "'page_table' must have shape"),
    ]
    for keywords, kind, message in cases:
        with pytest.raises(kind, match=message):
            fa3.flash_attn_with_kvcache(*appending, **keywords)
    assert cache.equal(before)
