"""An MLA layer. Decodes attend to the latent cache, and prompts to K and V expanded from it."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.attention.backend import MLAAttentionImpl

import treadle
from treadle._compose import Parameter, attention_text
from treadle._dtypes import dtype_name
from treadle._native import CAUSAL
from treadle.vllm._clauses import all_clauses, clauses_of, with_own
from treadle.vllm._latent_cache import latent_cache
from treadle.vllm._mla_metadata import Piece, TreadleMLAMetadata
from treadle.vllm._serving import Call, Need, check_engine, decline, example, need_of

#: For the user's clauses, since a piece may hold only some of a request's keys.
_IN_WHOLE_REQUEST = [
    "let k.pos = first_key + k.pos",
    "let k.len = lengths[request]",
    "let k.head = 0",
    "let q.pos = k.len - q.len + q.row",
]
# PyTorch's copies between strided tensors move one element at a time.
_JOIN = """
transform mla_keys(own: ragged {dtype}[{heads}, {own}], shared: ragged {dtype}[{heads}, {shared}])
    -> (left: ragged {dtype}[{heads}, {own}], right: ragged {dtype}[{heads}, {shared}]) {{
  left  <- own
  right <- shared
}}"""


class TreadleMLAImpl(MLAAttentionImpl[TreadleMLAMetadata]):
    supports_dcp = supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: torch.nn.Module,
        **others: Any,
    ) -> None:
        check_engine(others)
        config = get_current_vllm_config()
        decline(
            MLA_with_context_parallelism=config.parallel_config.decode_context_parallel_size > 1
        )
        self._entries, self._is_batch_invariant = all_clauses(config), envs.VLLM_BATCH_INVARIANT
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self.kv_lora_rank, self.kv_b_proj = kv_lora_rank, kv_b_proj
        self.qk_nope_head_dim, self.v_head_dim = qk_nope_head_dim, v_head_dim
        self._dtype = config.model_config.dtype
        self._cache = latent_cache(kv_cache_dtype, self._dtype, kv_lora_rank, qk_rope_head_dim)

        self._qk_head_dim, self._type = qk_head_dim, dtype_name(self._dtype, "dtype")
        self._query_dims = {"q": head_size}
        if kv_lora_rank % 64 == 0 and kv_lora_rank < head_size:
            self._query_dims = {"q": kv_lora_rank, "q_rest": head_size - kv_lora_rank}
        self._join_spec = _JOIN.format(
            dtype=self._type, heads=num_heads, own=qk_nope_head_dim, shared=qk_rope_head_dim
        )
        self._join = treadle.compile(self._join_spec) if qk_rope_head_dim else None

    def _rows(self, name: str, dim: int) -> Parameter:
        return Parameter(name, f"ragged {self._type}[HQ, {dim}]", None)

    def _keys_of_latent(self) -> tuple[list[Parameter], list[str], str]:
        """The parameters, the clauses and the mask that choose the keys of the latent cache."""
        return [], [], CAUSAL

    def _lists(self) -> dict[str, Tensor]:
        """The arguments for those parameters."""
        return {}

    def _make_calls(self, layer: Any) -> None:
        own, index = clauses_of(layer.layer_name, self._entries)
        first_head = get_tensor_model_parallel_rank() * self.num_heads

        def call(
            parameters: list[Parameter], before: list[str], keep: str, factor: str = ""
        ) -> Call:
            parameters.append(Parameter("scale", "f32", self.scale))
            score = "dot(q, k) * scale" + factor
            clauses = [*before, *with_own(own, index, first_head, keep, score, parameters)]
            clauses += [f"output out{factor}"] if factor else []
            text = attention_text(self.num_heads, self.head_size, parameters, self._type, clauses)
            return Call(text, {name: value for name, _, value in parameters if value is not None})

        lists, before, keep = self._keys_of_latent()
        latent = [
            *(self._rows(name, dim) for name, dim in self._query_dims.items()),
            *self._cache.parameters(),
            Parameter("v", f"k[:{self.kv_lora_rank}]", None),
            *lists,
        ]
        self._decode = call(latent, before, keep, self._cache.factor)

        dims = {"q": self._qk_head_dim, "k": self._qk_head_dim, "v": self.v_head_dim}
        expanded = [self._rows(name, dim) for name, dim in dims.items()]
        self._has_clauses, precision = bool(own.keep or own.score), own.of_precision()
        if self._has_clauses:
            place = Parameter("first_key", "i32", None), Parameter("lengths", "index[batch]", None)
            self._prefill = call([*expanded, *place], [*precision, *_IN_WHOLE_REQUEST], CAUSAL)
        else:
            ahead = Parameter("ahead", "i32", None)
            self._prefill = call([*expanded, ahead], precision, "k.pos <= q.pos + ahead")

    def treadle_needs(self, layer: Any, page_size: int, device: torch.device) -> list[Need]:
        self._make_calls(layer)
        write = self._cache.need_to_write(layer._k_scale)
        if self._is_batch_invariant or self.is_sparse:
            return [write, Need(self._decode.spec, page_size)]
        outputs = example(2, 1, self.num_heads, self.v_head_dim, dtype=self._dtype)
        return [
            write,
            Need(self._decode.spec, page_size),
            Need(self._prefill.spec),
            *([Need(self._join_spec)] if self._join else []),
            need_of(treadle.merge, outputs, example(2, 1, self.num_heads, dtype=torch.float32)),
        ]

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        tokens = min(kv_c_normed.shape[0], slot_mapping.numel())  # Either may be padded.
        latent, slots = kv_c_normed[:tokens, None], slot_mapping.flatten()[:tokens]
        self._cache.write(latent, k_pe[:tokens], kv_cache, slots, k_scale)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: TreadleMLAMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        decode = attn_metadata.decode
        assert decode is not None
        if not isinstance(q, tuple):
            parts = q.tensor_split([self._query_dims["q"]], -1)
        else:
            parts = q if "q_rest" in self._query_dims else (torch.cat(q, -1),)
        out = self._decode(
            **dict(zip(self._query_dims, parts, strict=False)),
            **self._cache.arguments(kv_c_and_k_pe_cache, layer._k_scale),
            **self._lists(),
            q_starts=decode.query_start_loc,
            kv_lens=decode.seq_lens,
            page_table=decode.block_table,
            max_q_len=decode.max_query_len,
            batch_invariant=bool(self._is_batch_invariant),
        )
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: TreadleMLAMetadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        output, lse = output.view(-1, self.num_heads, self.v_head_dim), None
        for piece in attn_metadata.pieces:
            k, v = self._expand(kv_c_and_k_pe_cache, piece, k_scale)
            out = output[piece.tokens]
            if piece.is_earlier:
                earlier = self._attend_to(piece, q[piece.tokens], k, v, None)
                joined, lse = treadle.merge([out, earlier[0]], [lse, earlier[1]])
                out.copy_(joined)
            else:
                lse = self._attend_to(piece, q[piece.tokens], k, v, out)[1]

    def _expand(self, cache: Tensor, piece: Piece, k_scale: Tensor) -> tuple[Tensor, Tensor]:
        latent = self._cache.read(cache, piece.pages, k_scale).flatten(0, 1)
        expanded = self.kv_b_proj(latent[:, : self.kv_lora_rank])[0]
        own, v = expanded.view(latent.shape[0], self.num_heads, -1).split(
            [self.qk_nope_head_dim, self.v_head_dim], -1
        )
        if self._join is None:
            return own, v
        shared = latent[:, None, self.kv_lora_rank :].expand(-1, self.num_heads, -1)
        dims = [own.shape[-1], shared.shape[-1]]
        k = own.new_empty(*own.shape[:2], sum(dims))
        left, right = k.split(dims, -1)
        self._join(own, shared, left=left, right=right)
        return k, v

    def _attend_to(
        self, piece: Piece, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        place: dict[str, Any] = {"ahead": q.shape[0] if piece.is_earlier else 0}
        if self._has_clauses:
            place = {"first_key": piece.first_key, "lengths": piece.seq_lens}
        return self._prefill(
            q,
            k=k,
            v=v,
            **place,
            q_starts=piece.q_starts,
            kv_starts=piece.kv_starts,
            kv_lens=piece.kv_lens,
            max_q_len=piece.max_query_len,
            out=out,
            lse=True,
        )


class TreadleSparseImpl(TreadleMLAImpl):
    """Each token attends to the positions that vLLM's indexer has chosen for it."""

    is_sparse, supports_dense_mha_prefill = True, False

    def __init__(
        self,
        indexer: Any = None,
        topk_indices_buffer: Tensor | None = None,
        index_group_builder: Any = None,
        **others: Any,
    ) -> None:
        super().__init__(**others)
        self._indexer, self._shared_choice = indexer, topk_indices_buffer

    def _keys_of_latent(self) -> tuple[list[Parameter], list[str], str]:
        """The indexer chooses no later key, and fills a short list with -1."""
        clause = "keys chosen[q.start + q.row, n] for n < size(chosen, 1)"
        return [Parameter("chosen", "index[_, _]", None)], [clause], "true"

    def _lists(self) -> dict[str, Any]:
        """A layer with no indexer takes an earlier one's choice. vLLM may replace a drafter's."""
        has_own = self._indexer is not None
        return {"chosen": self._indexer.topk_indices_buffer if has_own else self._shared_choice}

    def record_logical_topk_ready(self) -> None:
        """The indexer runs on the same stream, so there is nothing to wait for."""
