"""The example specs against f64, with at most twice the error of PyTorch's kernels."""

from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import oracle
import treadle
from oracle import causal, randn

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[3] / "examples"

#: For each example, its arguments, its mask and its score.
VARIANTS = {
    "llama3": ({}, causal, None),
    "alibi": ({}, causal, lambda s, b, h, i, j: s + torch.exp2(-(h + 1) / 4) * (j - i)),
    "softcap": ({"cap": 50.0}, causal, lambda s, b, h, i, j: 50 * torch.tanh(s / 50)),
    "window": ({"window": 100}, lambda b, h, i, j: (j <= i) & (i - j < 100), None),
}


def pytorch(q, k, v, keep, score):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if keep is causal and score is None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    mask = create_block_mask(keep, None, None, q.shape[2], k.shape[2], q.device)
    attend = torch.compile(flex_attention, dynamic=False)
    return attend(q, k, v, score, mask, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize("name", VARIANTS)
def test_example(name):
    arguments, keep, score = VARIANTS[name]
    kernel = treadle.compile(EXAMPLES / f"{name}.attn")
    if name == "alibi":
        arguments = {"slopes": torch.exp2(-torch.arange(1, 33) / 4)}
    q, k, v = (randn(1, 4096, heads, 128) for heads in (32, 8, 8))
    # Every variant is causal, so the result for a shorter length is a prefix of this one.
    theirs = pytorch(q, k, v, keep, score)
    parts = [
        oracle.dense(q[:, end - 256 : end], k[:, :end], v[:, :end], keep=keep, score=score)[0]
        for end in range(256, 4097, 256)
    ]
    exact = torch.cat(parts, dim=1)
    for length in 1, 127, 129, 1000, 4096:
        ours = kernel(q[:, :length], k[:, :length], v[:, :length], **arguments)
        error, allowed = ours - exact[:, :length], 2 * (theirs - exact)[:, :length]
        assert error.abs().max() <= allowed.abs().max()
        assert error.norm() <= allowed.norm()
