"""lmdeploy's paged attention."""

from torch import Tensor

import treadle

__all__ = ["paged_attention_fwd"]


def paged_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    block_offsets: Tensor,
    q_start_loc: Tensor,
    q_seqlens: Tensor,
    kv_seqlens: Tensor,
    max_seqlen: int,
    window_size: int | None = -1,
) -> None:
    """Causal attention over a paged cache, into `o`. A window of W keeps W + 1 keys."""
    treadle.attention(
        q,
        k,
        v,
        causal=True,
        window=window_size + 1 if window_size is not None and window_size > 0 else None,
        q_starts=q_start_loc,
        q_lens=q_seqlens,
        kv_lens=kv_seqlens,
        page_table=block_offsets,
        max_q_len=max_seqlen,
        out=o,
    )
