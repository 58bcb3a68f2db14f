import math

import pytest
import torch

import oracle
import treadle
from oracle import assert_close, causal, randn
from treadle.compat import atb

ALIBI = {
    4: lambda i, j: i - j,
    5: lambda i, j: (i - j).clamp_min(0).sqrt(),
    6: lambda i, j: j,
}


def slopes_for(heads):
    n = 2 ** int(math.log2(heads))
    first = [2 ** (-8 * (h + 1) / n) for h in range(n)]
    return torch.tensor(first + [2 ** (-4 * (2 * m + 1) / n) for m in range(heads - n)])


def check(lengths, arguments, heads=(6, 2), dims=(64, 45), dtype=torch.bfloat16, **variant):
    shapes = (heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1]), (heads[0], dims[1])
    q, k, v, out = (randn(sum(lengths), *shape, dtype=dtype) for shape in shapes)
    options = {"num_heads": heads[0], "num_kv_heads": heads[1], "scale_value": 0.1, **arguments}
    flat = out.flatten(1)
    seq_len = torch.tensor(lengths, device="cpu")
    assert atb._npu_flash_attention_v2(q.flatten(1), k, v, seq_len, out=flat, **options) is flat
    requests = (x.split(lengths) for x in (q, k, v))
    assert_close(out, oracle.packed(*requests, scale=0.1, **variant)[0])


def alibi_case(mask_type, heads):
    slopes = slopes_for(heads) * (1 if mask_type == 6 else -1)
    arguments = {"mask_type": mask_type, "slopes": slopes, "mask": randn(256, 256)}
    return arguments, lambda s, b, h, i, j: s + slopes[h] * ALIBI[mask_type](i, j)


@pytest.mark.memcheck
@pytest.mark.parametrize("mask_type", ALIBI)
def test_alibi_from_positions(backend, mask_type):
    arguments, score = alibi_case(mask_type, 6)
    check([20, 37], arguments, keep=causal, score=score)


@pytest.mark.parametrize(
    ("mask_type", "leading"), [(1, ()), (1, (2,)), (2, (6,)), (2, (2, 6))], ids=str
)
def test_added_masks(device, mask_type, leading):
    mask = randn(*leading, 40, 40, dtype=torch.float16)
    mask[..., 3] = -math.inf
    wide = (mask.unsqueeze(-3) if mask_type == 1 else mask).expand(2, 6, 40, 40)
    arguments = {"mask_type": mask_type, "mask": mask}
    check([20, 37], arguments, dtype=mask.dtype, score=lambda s, b, h, i, j: s + wide[b, h, i, j])


def test_no_mask_and_a_mask_of_ones(backend):
    mask = (torch.rand(2, 40, 40) < 0.3).bfloat16()
    check([20, 37], {"mask_type": 0})
    check([20, 37], {"mask_type": 1, "mask": mask}, keep=lambda b, h, i, j: mask[b, i, j] == 0)


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(1, 17))
def test_every_value_dim(first):
    arguments, score = alibi_case(4, 12)
    index = torch.arange(1024)
    bias = score(0, 0, torch.arange(12)[:, None, None], index[:, None], index)
    mask = bias.where(index <= index[:, None], -math.inf).bfloat16()
    for dim in range(first, 128, 16):
        sizes = (12, 1), (128, dim)
        check([1024], arguments, *sizes, keep=causal, score=score)
        check([1024], {"mask": mask}, *sizes, score=lambda s, b, h, i, j: s + mask)


@pytest.mark.parametrize(
    ("lengths", "arguments", "message"),
    [
        ([8], {"mask_type": 3}, "'mask_type' is 3"),
        ([8], {"mask_type": 4}, "needs 'slopes'"),
        ([8], {}, "needs a 'mask'"),
        ([8], {"mask": torch.zeros(2, 7, 7)}, "cannot cover 8 tokens"),
        ([8], {"mask": torch.zeros(3, 8, 8)}, r"'mask' must have shape \[2, any, any\]"),
        ([5, 4], {"mask_type": 0}, "'seq_len'"),
        ([8], {"mask_type": 0, "num_heads": 4}, "'query' must have shape"),
    ],
)
def test_bad_arguments(lengths, arguments, message):
    x = randn(8, 2, 16)
    with pytest.raises(treadle.Error, match=message):
        atb.flash_attention_v2(x, x, x, lengths, out=x.clone(), **arguments)
