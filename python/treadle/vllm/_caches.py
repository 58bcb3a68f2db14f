"""vLLM's quantized caches: what their names mean, and where things lie in their pages."""

from typing import NamedTuple

import torch
from torch import Tensor

#: With a scale for the tensor, or for each head.
FP8_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_STEP_BYTES = 4


class Stepped(NamedTuple):
    """A cache with a step for each token and head."""

    element: str
    dtype: torch.dtype

    def row_bytes(self, dim: int) -> int:
        return dim // 2 if self.element == "i4" else dim

    def bytes(self, dim: int) -> int:
        """Of K, V and their steps, for one token and head."""
        return 2 * (self.row_bytes(dim) + _STEP_BYTES)

    def views(self, cache: Tensor) -> dict[str, Tensor]:
        """Of `[pages, heads, page_size, bytes]`, as `[pages, page_size, heads, ...]`.

        A step beside each row would spoil the rows' alignment. So each head's share of a page holds
        all its K, all its V, and then their steps.
        """
        pages, heads, tokens, size = cache.shape
        row = size // 2 - _STEP_BYTES
        # If vLLM has ordered a page by tokens, the heads share out its bytes all the same.
        strides = cache.stride(0), max(cache.stride(1), tokens * size), 1
        shares = cache.as_strided((pages, heads, tokens * size), strides)
        rows, steps = shares.tensor_split([2 * tokens * row], -1)
        k, v = rows.view(self.dtype).unflatten(-1, (2, tokens, row)).permute(2, 0, 3, 1, 4)
        of_k, of_v = steps.view(torch.float32).unflatten(-1, (2, tokens)).permute(2, 0, 3, 1)
        return {"k": k, "v": v, "k_steps": of_k, "v_steps": of_v}


STEPPED = {
    "int8_per_token_head": Stepped("i8", torch.int8),
    "fp8_per_token_head": Stepped("e4m3", torch.float8_e4m3fn),
    "int4_per_token_head": Stepped("i4", torch.uint8),
}


def hadamard(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A rotation that spreads a large channel over the others, which 4 bits would else lose.

    It mixes each run of channels whose length is the greatest power of two that divides `dim`.
    """
    run = dim & -dim
    matrix = torch.eye(dim // run, dtype=torch.float64, device="cpu")
    while len(matrix) < dim:
        matrix = torch.kron(matrix, matrix.new_tensor([[1, 1], [1, -1]]))
    return (matrix / run**0.5).to(device, dtype)
