"""`precision="8bit"`."""

import difflib
import inspect

import pytest
import torch
import transformers

import oracle
import treadle
from oracle import randn
from test_transformers import load, pretrained

E4M3 = torch.float8_e4m3fn
ALWAYS = {"precision": "8bit", "schedule": "eight_bits=2"}


@pytest.fixture(params=["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request):
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this GPU has no 8-bit wgmma")
    return {"backend": request.param, "target": "sm_90a"}


def error(out, expected):
    return ((out.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("dtype", "allowed"), [(E4M3, 0.028), (torch.bfloat16, 0.042)])
def test_it_rounds_within_the_documented_error(hopper, dtype, allowed):
    q, k, v = randn(1, 70, 2, 128, dtype=dtype), *randn(2, 1, 300, 1, 128, dtype=dtype)
    sinks = torch.randn(2)
    out, lse = treadle.attention(
        q, k, v, causal=True, sinks=sinks, k_scale=0.5, return_lse=True, **ALWAYS, **hopper
    )
    expected, expected_lse = oracle.dense(q, 0.5 * k.float(), v, keep=oracle.causal, sinks=sinks)
    assert 0.01 < error(out, expected) < allowed
    assert (lse - expected_lse).abs().max() < 0.01


def test_a_small_call_gets_the_bits_of_the_exact_precision(backend):
    q, k, v = randn(3, 1, 40, 1, 128)
    assert treadle.attention(q, k, v, precision="8bit").equal(treadle.attention(q, k, v))


def test_the_keyword_the_op_spec_and_a_traced_call_agree():
    q, k, v = randn(3, 1, 40, 1, 128)
    assert 'precision "8bit"' in treadle.spec_of(treadle.attention, q, k, v, precision="8bit")
    assert "precision" not in treadle.spec_of(treadle.attention, q, k, v, precision="exact")
    spec = treadle.AttentionSpec(heads=1, dim=128, precision="8bit")
    expected = treadle.attention(q, k, v)
    assert spec.compile()(q, k, v).equal(expected)
    traced = torch.compile(treadle.attention, fullgraph=True, backend="eager")
    assert traced(q, k, v, precision="8bit").equal(expected)


def test_other_words_and_gradients_are_refused():
    q, k, v = randn(3, 1, 8, 1, 16)
    with pytest.raises(treadle.ArgumentError, match="must be 'exact' or '8bit', not 'fp8'"):
        treadle.attention(q, k, v, precision="fp8")
    with pytest.raises(treadle.Error, match='no gradient with precision "8bit"'):
        treadle.attention(q.requires_grad_(), k, v, precision="8bit")


@torch.no_grad()
def test_a_pretrained_models_perplexity_moves_by_under_a_percent(hopper):
    def attend(module, query, key, value, mask, scaling=None, **_):
        q, k, v = (x.transpose(1, 2).half() for x in (query, key, value))
        out = treadle.attention(q, k, v, causal=True, scale=scaling, **ALWAYS, **hopper)
        return out.float(), None

    transformers.AttentionInterface.register("eight_bits", attend)
    name, _, tokenizer = pretrained()
    page = " ".join(inspect.getdoc(difflib.SequenceMatcher).split())
    tokens = tokenizer(page, return_tensors="pt").input_ids[:, :400]
    exact, ours = (
        load(name, attn_implementation=kind).float()(tokens, labels=tokens).loss.exp()
        for kind in ("sdpa", "eight_bits")
    )
    assert 0 < abs(ours / exact - 1) < 0.01
