"""One step's requests, as the layers other than MLA take them."""

import dataclasses
import enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from treadle.vllm._serving import decline, prepare


class Mask(enum.Enum):
    CAUSAL = enum.auto()
    BIDIRECTIONAL = enum.auto()
    #: Causal, but the tokens of one image see each other.
    SPANS = enum.auto()


@dataclasses.dataclass
class TreadleMetadata:
    """vLLM's own tensors, so a CUDA graph sees each step's values."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    mask: Mask
    #: `[2, tokens]`: the first and last position of each query's span.
    spans: Tensor | None


class TreadleMetadataBuilder(AttentionMetadataBuilder[TreadleMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        drafts = getattr(vllm_config.speculative_config, "num_speculative_tokens", 0) or 0
        self._longest_decode = 1 + drafts
        self._spans: Tensor | None = None
        self._spans_in_use = False
        if vllm_config.model_config.is_mm_prefix_lm:
            tokens = vllm_config.scheduler_config.max_num_batched_tokens
            self._spans = torch.full((2, tokens), -1, dtype=torch.int32, device=device)
        prepare(vllm_config, layer_names, kv_cache_spec.block_size, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> TreadleMetadata:
        common = common_attn_metadata
        decline(masks_that_differ_between_requests=isinstance(common.causal, Tensor))
        mask = Mask.CAUSAL if common.causal else Mask.BIDIRECTIONAL
        if self._spans is not None and self._fill_spans(self._spans, common) and common.causal:
            mask = Mask.SPANS
        requests = common.query_start_loc.shape[0] - 1
        return TreadleMetadata(
            *(common.num_actual_tokens, common.max_query_len, common.max_seq_len),
            common.query_start_loc,
            common.seq_lens[:requests],
            common.block_table_tensor[:requests],
            common.slot_mapping,
            mask,
            self._spans,
        )

    def _fill_spans(self, spans: Tensor, common: Any) -> bool:
        """Gives whether any query is in one."""
        found = None
        for request, ranges in (common.mm_req_doc_ranges or {}).items():
            if not ranges:
                continue
            first_token, end_token = common.query_start_loc_cpu[request : request + 2].tolist()
            # A bound that is too high is one of a decode, whose queries lie past every span.
            end = int(common.seq_lens_cpu_upper_bound[request])
            begin, to_token = end - (end_token - first_token), end_token - end
            for first, last in ranges:
                if first >= last or last < begin or first >= end:
                    continue
                if found is None:
                    found = np.full(spans.shape, -1, dtype=np.int32)
                rows = found[:, max(first, begin) + to_token : min(last + 1, end) + to_token]
                rows[0] = np.where(rows[1] < 0, first, np.minimum(rows[0], first))
                rows[1] = np.maximum(rows[1], last)
        if found is not None:
            spans.copy_(torch.from_numpy(found), non_blocking=True)
        elif self._spans_in_use:
            spans.fill_(-1)
        self._spans_in_use = found is not None
        return self._spans_in_use

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> TreadleMetadata:
        """A graph keeps its kernel, so one that may get a prompt must be ready for its images."""
        metadata = self.build(0, common_attn_metadata)
        if self.vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL:
            # vLLM may capture this graph on decodes, and then replay it on one prompt.
            metadata.max_query_len = metadata.num_actual_tokens
        takes_prompts = metadata.max_query_len > self._longest_decode
        if self._spans is not None and metadata.mask is Mask.CAUSAL and takes_prompts:
            metadata.mask = Mask.SPANS
        return metadata

    def update_block_table(
        self, metadata: TreadleMetadata, blk_table: Tensor, slot_mapping: Tensor
    ) -> TreadleMetadata:
        table = blk_table[: metadata.seq_lens.shape[0]]
        return dataclasses.replace(metadata, block_table=table, slot_mapping=slot_mapping)

    def update_draft_decode_metadata(self, metadata: TreadleMetadata) -> None:
        """Nothing in it is derived from the lengths."""
