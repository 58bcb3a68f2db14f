import math

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, or_masks

import oracle
import treadle
from oracle import assert_close, assert_within, randn


def check(score_mod=None, mask_mod=None, **options):
    """The oracle calls the same functions on real tensors, with indices from the top left."""
    q, k, v = randn(2, 20, 4, 64), randn(2, 30, 2, 64), randn(2, 30, 2, 64)
    out, lse = treadle.flex_attention(
        *(x.transpose(1, 2) for x in (q, k, v)),
        score_mod=score_mod,
        mask_mod=mask_mod,
        return_lse=True,
        **options,
    )
    expected = oracle.dense(
        *(q, k, v),
        score=score_mod and (lambda s, b, h, i, j: score_mod(s, torch.tensor(b), h, i - 10, j)),
        keep=mask_mod and (lambda b, h, i, j: mask_mod(torch.tensor(b), h, i - 10, j)),
        **options,
    )
    assert_close(out.transpose(1, 2), expected[0])
    assert_within(lse.transpose(1, 2), expected[1], 2e-3, 1e-4)


def test_captured_tensors(backend):
    slopes, relative = torch.rand(4), randn(4, 50)
    documents, prefix = torch.arange(30) // 7, torch.tensor([3, 11])
    causal_in_document = and_masks(oracle.causal, lambda b, h, i, j: documents[i] == documents[j])
    check(
        lambda s, b, h, i, j: 5 * torch.tanh(s / 5) + slopes[h] * (j - i) + relative[h, i - j],
        or_masks(causal_in_document, lambda b, h, i, j: j < prefix[b]),
        scale=0.2,
    )


SCORES = [
    None,
    lambda s, b, h, i, j: s - torch.exp2(-(h + 1) * 8.0 / 4) * (i - j).abs(),
    lambda s, b, h, i, j: torch.where((i + j) % 3 == 0, -math.inf, s),
    lambda s, b, h, i, j: s.where(i > j, 2 * s).masked_fill(j == 4, -1.5),
    lambda s, b, h, i, j: s.clamp(-0.5, 1) + torch.clamp(i - j, min=-2).float().sigmoid(),
    lambda s, b, h, i, j: torch.relu(s) ** 2 - (i - j) ** 2 / 100 + 2 ** (-s.abs()),
    lambda s, b, h, i, j: s + (i - j) // 4 * 0.1 + torch.div(j, 3, rounding_mode="floor").sqrt(),
    lambda s, b, h, i, j: s + (i > j) + (j >> 1 & 3).to(s.dtype) - torch.maximum(b, h).log1p(),
    lambda s, b, h, i, j: s * torch.tensor(0.5) + (torch.tensor([2.0]) - j).cos() + (j / 4).floor(),
]
MASKS = [
    lambda b, h, i, j: ~(j > i) ^ (j == 0),
    lambda b, h, i, j: torch.logical_or(abs(i - j) <= 2, torch.logical_not(j % 5)),
    lambda b, h, i, j: (i // 4 == j // 4) & (h != b),
]


@pytest.mark.parametrize("score_mod", SCORES)
def test_scores(score_mod):
    check(score_mod)


@pytest.mark.parametrize("mask_mod", MASKS)
def test_masks(mask_mod):
    check(mask_mod=mask_mod)


def test_indexing_one_axis_at_a_time():
    q, bias = randn(1, 2, 5, 16), torch.randn(2, 5)
    chained = treadle.flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[h][j])
    assert chained.equal(treadle.flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[h, j]))


TABLE = torch.zeros(4, 4)
UNTRACEABLE = [
    (lambda s, b, h, i, j: s if i > j else -s, "use torch.where"),
    (lambda s, b, h, i, j: math.tanh(s), "instead of math's"),
    (lambda s, b, h, i, j: torch.lgamma(s), "torch.lgamma is not supported"),
    (lambda s, b, h, i, j: s.softmax(0), "the method softmax is not supported"),
    (lambda s, b, h, i, j: s + TABLE[h], "indexed down to one element"),
    (lambda s, b, h, i, j: s + TABLE[h, s], "an index must be an integer"),
    (lambda s, b, h, i, j: None, "neither a number nor a tensor"),
]


@pytest.mark.parametrize(("score_mod", "message"), UNTRACEABLE)
def test_an_error_is_at_the_users_line(score_mod, message):
    with pytest.raises(treadle.SpecError, match=message) as raised:
        check(score_mod)
    assert (raised.value.file, raised.value.line) == (__file__, score_mod.__code__.co_firstlineno)
