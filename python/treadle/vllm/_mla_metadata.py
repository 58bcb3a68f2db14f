"""One step's requests, as an MLA layer takes them: the decodes first, and then the prompts."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from treadle.vllm._serving import decline, prepare

#: vLLM sets memory aside for the K and V of about this many tokens.
_MOST_EXPANDED_KEYS = 64 * 1024


class Decodes(NamedTuple):
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_query_len: int


class Piece(NamedTuple):
    """Keys of some prompts, few enough to expand into K and V at once."""

    #: The queries, among the tokens of the prompts.
    tokens: slice
    q_starts: Tensor
    kv_starts: Tensor
    kv_lens: Tensor
    #: The keys are read as whole pages, so each request's start at a multiple of the page size.
    pages: Tensor
    max_query_len: int
    #: Of the whole requests, and the position in them of the piece's first key.
    seq_lens: Tensor
    first_key: int
    #: If so, it holds old keys of the one prompt of the piece before, and its queries see them all.
    is_earlier: bool


@dataclasses.dataclass
class TreadleMLAMetadata:
    """vLLM's layer reads all but the pieces."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    slot_mapping: Tensor
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int
    decode: Decodes | None
    pieces: list[Piece]
    prefill: None = None
    shardq: None = None


def cut(lengths: Sequence[int], most: int) -> Iterator[list[tuple[int, int, int]]]:
    """Each piece's requests, with their first and end page. One that is too long is cut from its
    end, so that its first piece holds all the keys that the causal mask may hide."""
    group: list[tuple[int, int, int]] = []
    for request, length in enumerate(lengths):
        if group and sum(end for _, _, end in group) + length > most:
            yield group
            group = []
        if length <= most:
            group.append((request, 0, length))
        else:
            yield from ([(request, max(end - most, 0), end)] for end in range(length, 0, -most))
    if group:
        yield group


class TreadleMLAMetadataBuilder(AttentionMetadataBuilder[TreadleMLAMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    _may_expand = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        # Expanded keys round differently, so for the same bits prompts must count as decodes.
        self._expands = self._may_expand and not envs.VLLM_BATCH_INVARIANT
        longest = vllm_config.model_config.max_model_len
        queries = min(vllm_config.scheduler_config.max_num_batched_tokens, longest)
        # The host's lengths may count drafts that were rejected.
        keys = max(min(8 * longest, _MOST_EXPANDED_KEYS), queries + self.reorder_batch_threshold)
        # A request's last page may hold just one key.
        self._most_pages = 1 + -(-(keys - 1) // kv_cache_spec.block_size)
        prepare(vllm_config, layer_names, kv_cache_spec.block_size, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> TreadleMLAMetadata:
        common = common_attn_metadata
        decline(MLA_with_no_causal_mask=common.causal is not True)
        longest = self.reorder_batch_threshold if self._expands else common.max_query_len
        decodes, prompts, decode_tokens, _ = split_decodes_and_prefills(common, longest)
        decode = Decodes(
            common.query_start_loc[: decodes + 1],
            common.seq_lens[:decodes],
            common.block_table_tensor[:decodes],
            min(common.max_query_len, longest),
        )
        return TreadleMLAMetadata(
            *(common.num_actual_tokens, common.max_query_len, common.max_seq_len),
            *(common.query_start_loc, common.slot_mapping, decodes, decode_tokens, prompts),
            decode if decodes else None,
            [*self._pieces(common, decodes, prompts)] if prompts else [],
        )

    def _on_device(self, *arrays: Any) -> tuple[Tensor, ...]:
        """In one copy, and from pinned memory, so that the host need not wait for the GPU."""
        joined = torch.from_numpy(np.concatenate(arrays, dtype=np.int32))
        joined = joined.pin_memory() if self.device.type == "cuda" else joined
        return joined.to(self.device, non_blocking=True).split([len(x) for x in arrays])

    def _pieces(self, common: Any, decodes: int, prompts: int) -> Iterator[Piece]:
        starts = common.query_start_loc_cpu[decodes : decodes + prompts + 1].numpy()
        starts = starts - starts[0]
        page_size = self.kv_cache_spec.block_size
        bounds = common.seq_lens_cpu_upper_bound[decodes : decodes + prompts].tolist()
        lengths = [-(-bound // page_size) for bound in bounds]
        for group in cut(lengths, self._most_pages):
            (first, first_page, end_page), end = group[0], group[-1][0] + 1
            sizes = np.array([stop - start for _, start, stop in group])
            q_starts, kv_starts, most_keys, rows, columns = self._on_device(
                starts[first : end + 1] - starts[first],
                np.cumsum([0, *sizes]) * page_size,
                sizes * page_size,
                np.repeat(np.arange(decodes + first, decodes + end), sizes),
                np.concatenate([np.arange(*pages) for _, *pages in group]),
            )
            seq_lens = common.seq_lens[decodes + first : decodes + end]
            yield Piece(
                slice(int(starts[first]), int(starts[end])),
                q_starts,
                kv_starts,
                (seq_lens - first_page * page_size).clamp(max=most_keys),
                common.block_table_tensor[rows, columns],
                int(np.diff(starts[first : end + 1]).max()),
                seq_lens,
                first_page * page_size,
                end_page < lengths[first],
            )


class TreadleSparseMetadataBuilder(TreadleMLAMetadataBuilder):
    """Each token has keys of its own, so those of prompts read the latent cache too."""

    _may_expand = False
