"""xformers' structured masks. They hold lengths, on the GPU if there is one, and never a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, Self, TypeAlias

import torch
from torch import Tensor

from treadle._compose import Parameter
from treadle._errors import ArgumentError

_TOP_LEFT = "k.pos <= q.row"
_BOTTOM_RIGHT = "k.pos <= q.pos"
_Device: TypeAlias = torch.device | str | None


def _indices(values: Sequence[int], device: _Device) -> Tensor:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return torch.tensor(values, dtype=torch.int32, device=device)


@dataclass
class _SeqLenInfo:
    seqstart: Tensor
    seqstart_py: list[int]
    max_seqlen: int

    @staticmethod
    def of(lengths: Sequence[int], device: _Device) -> "_SeqLenInfo":
        if min(lengths, default=0) < 0:
            raise ArgumentError("a length cannot be negative")
        starts = [0, *accumulate(lengths)]
        return _SeqLenInfo(_indices(starts, device), starts, max(lengths, default=0))


@dataclass
class _PaddedSeqLenInfo(_SeqLenInfo):
    seqlen: Tensor
    seqlen_py: list[int]
    padding: int

    @staticmethod
    def padded(lengths: Sequence[int], padding: int, device: _Device) -> "_PaddedSeqLenInfo":
        if not all(0 <= length <= padding for length in lengths):
            raise ArgumentError(f"'kv_seqlen' must hold lengths from 0 to {padding}")
        rows = _SeqLenInfo.of([padding] * len(lengths), device)
        return _PaddedSeqLenInfo(
            *(rows.seqstart, rows.seqstart_py, max(lengths, default=0)),
            *(_indices(lengths, device), list(lengths), padding),
        )


def _expect_one_batch(q_seqlen: Sequence[int], kv_seqlen: Sequence[int]) -> None:
    if len(q_seqlen) != len(kv_seqlen):
        raise ArgumentError(f"'q_seqlen' has {len(q_seqlen)} entries, 'kv_seqlen' {len(kv_seqlen)}")


class AttentionBias:
    """The base of the masks."""

    _keep: ClassVar[str] = "true"

    def _parameters(self) -> list[Parameter]:
        return []


class LowerTriangularMask(AttentionBias):
    """Causal, aligned top-left."""

    _keep = _TOP_LEFT

    def __init__(self, device: _Device = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias


class LowerTriangularFromBottomRightMask(AttentionBias):
    _keep = _BOTTOM_RIGHT

    def make_local_attention(
        self, window_size: int
    ) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    """Keeps the last `_window_size` keys."""

    _window_size: int
    _keep = f"{_BOTTOM_RIGHT} and q.pos - k.pos < window"

    def __post_init__(self) -> None:
        if self._window_size < 1:
            raise ArgumentError(f"the window size must be positive, but is {self._window_size}")

    def _parameters(self) -> list[Parameter]:
        return [Parameter("window", "i32", self._window_size)]


@dataclass
class _PackedMask(AttentionBias):
    """Requests lie end to end in a batch of 1."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: Any

    def _keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """From `[tokens, heads, dim]`: K and V for the kernel, and what locates requests there."""
        if len(k) != self.k_seqinfo.seqstart_py[-1]:
            raise ArgumentError(
                f"'key' has {len(k)} tokens, but 'attn_bias' describes "
                f"{self.k_seqinfo.seqstart_py[-1]}"
            )
        return k, v, {"kv_starts": self.k_seqinfo.seqstart}


class BlockDiagonalMask(_PackedMask):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: _Device = None,
    ) -> Self:
        queries = _SeqLenInfo.of(q_seqlen, device)
        if kv_seqlen is None:
            return cls(queries, queries)
        _expect_one_batch(q_seqlen, kv_seqlen)
        return cls(queries, _SeqLenInfo.of(kv_seqlen, device))

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    _keep = _TOP_LEFT


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    _keep = _BOTTOM_RIGHT


class BlockDiagonalPaddedKeysMask(_PackedMask):
    """Request b has the first `kv_seqlen[b]` keys from `b * kv_padding` on."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: None = None,
        *,
        device: _Device = None,
    ) -> Self:
        if causal_diagonal is not None:
            raise ArgumentError("'causal_diagonal' is not supported")
        _expect_one_batch(q_seqlen, kv_seqlen)
        keys = _PaddedSeqLenInfo.padded(kv_seqlen, kv_padding, device)
        return cls(_SeqLenInfo.of(q_seqlen, device), keys)

    def make_paged(
        self,
        block_tables: Tensor,
        page_size: int,
        paged_type: type["PagedBlockDiagonalPaddedKeysMask"],
    ) -> "PagedBlockDiagonalPaddedKeysMask":
        return paged_type(self.q_seqinfo, self.k_seqinfo, block_tables, page_size)

    def _keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        k, v, arguments = super()._keys(k, v)
        return k, v, {**arguments, "kv_lens": self.k_seqinfo.seqlen}


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _keep = _BOTTOM_RIGHT


@dataclass
class PagedBlockDiagonalPaddedKeysMask(_PackedMask):
    """Key j of request b is on page `block_tables[b, j // page_size]` of a flat cache."""

    block_tables: Tensor
    page_size: int

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: _Device = None,
    ) -> Self:
        _expect_one_batch(q_seqlen, kv_seqlen)
        device = device or block_tables.device
        keys = _PaddedSeqLenInfo.padded(kv_seqlen, block_tables.shape[-1] * page_size, device)
        return cls(_SeqLenInfo.of(q_seqlen, device), keys, block_tables, page_size)

    def _keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        if self.page_size < 1 or len(k) % self.page_size or len(v) != len(k):
            raise ArgumentError(
                f"'key' and 'value' must hold whole pages of {self.page_size} tokens"
            )
        k, v = (x.unflatten(0, (-1, self.page_size)) for x in (k, v))
        return k, v, {"page_table": self.block_tables, "kv_lens": self.k_seqinfo.seqlen}


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    _keep = _BOTTOM_RIGHT
