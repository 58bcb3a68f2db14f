"""The ceiling for decode: a Triton kernel that reads a buffer once."""

import torch
import triton
import triton.language as tl

BLOCK = 8192


@triton.jit
def _sum_blocks(words: tl.tensor, sums: tl.tensor, count: int, block: tl.constexpr) -> None:
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + offsets, offsets < count, 0)))


def block_sums(words: torch.Tensor) -> torch.Tensor:
    sums = words.new_empty(triton.cdiv(len(words), BLOCK))
    _sum_blocks[(len(sums),)](words, sums, len(words), BLOCK, num_warps=8)
    return sums
