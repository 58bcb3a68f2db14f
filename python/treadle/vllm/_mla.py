"""An MLA layer. Decodes attend to the latent cache, and prompts to K and V expanded from it."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl

import treadle
from treadle.vllm._clauses import all_clauses
from treadle.vllm._mla_metadata import Piece, TreadleMLAMetadata
from treadle.vllm._serving import FP8_DTYPES, Call, Need, check_engine, decline, example, need_of

_DECODE = """
attention mla_decode({queries}, k: paged {cached}[1, {dim}], v: k[:{rank}],
                     scale: f32, step: f32[]) -> {dtype} {{
  keep   k.pos <= q.pos
  score  dot(q, k) * scale{stepped}
  output out{stepped}
}}"""
_PREFILL = """
attention mla_prefill(q: ragged {dtype}[{heads}, {dim}], k: ragged {dtype}[{heads}, {dim}],
                      v: ragged {dtype}[{heads}, {v_dim}], scale: f32, ahead: i32) -> {dtype} {{
  keep  k.pos <= q.pos + ahead
  score dot(q, k) * scale
}}"""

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
        decline(MLA_with_clauses_of_your_own=all_clauses(config))
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self.kv_lora_rank, self.kv_b_proj = kv_lora_rank, kv_b_proj
        self.qk_nope_head_dim, self.v_head_dim = qk_nope_head_dim, v_head_dim
        self._dtype, self._fp8 = config.model_config.dtype, FP8_DTYPES.get(kv_cache_dtype)

        dtype = {torch.float16: "f16", torch.bfloat16: "bf16"}[self._dtype]
        self._query_dims = {"q": head_size}
        if kv_lora_rank % 64 == 0 and kv_lora_rank < head_size:
            self._query_dims = {"q": kv_lora_rank, "q_rest": head_size - kv_lora_rank}
        decode = _DECODE.format(
            queries=", ".join(
                f"{name}: ragged {dtype}[{num_heads}, {dim}]"
                for name, dim in self._query_dims.items()
            ),
            dtype=dtype,
            dim=head_size,
            rank=kv_lora_rank,
            cached="e4m3" if self._fp8 else dtype,
            stepped=" * step" if self._fp8 else "",
        )
        prefill = _PREFILL.format(dtype=dtype, heads=num_heads, dim=qk_head_dim, v_dim=v_head_dim)
        self._decode, self._prefill = (Call(x, {"scale": self.scale}) for x in (decode, prefill))
        self._join_spec = _JOIN.format(
            dtype=dtype, heads=num_heads, own=qk_nope_head_dim, shared=qk_rope_head_dim
        )
        self._join = treadle.compile(self._join_spec) if qk_rope_head_dim else None

    def treadle_needs(self, layer: Any, page_size: int, device: torch.device) -> list[Need]:
        latent = example(1, 1, self.head_size, dtype=self._dtype)
        cache = example(1, 1, self.head_size, dtype=self._fp8 or self._dtype)
        write = need_of(
            self.do_kv_cache_update,
            *(latent[:, 0, : self.kv_lora_rank], latent[..., self.kv_lora_rank :], cache),
            *(example(1, dtype=torch.int64), self.kv_cache_dtype, layer._k_scale.cpu()),
        )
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
        cache = (kv_cache.view(self._fp8) if self._fp8 else kv_cache).unsqueeze(2)
        scale = k_scale if self._fp8 else None
        latent, slots = kv_c_normed[:tokens, None], slot_mapping.flatten()[:tokens]
        if k_pe.shape[-1] == 0:
            treadle.write_cache(latent, None, cache, None, slots, k_scale=scale)
        else:
            left, right = cache.split([self.kv_lora_rank, k_pe.shape[-1]], -1)
            treadle.write_cache(
                latent, k_pe[:tokens], left, right, slots, k_scale=scale, v_scale=scale
            )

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
            k=kv_c_and_k_pe_cache.unsqueeze(2),
            step=layer._k_scale.reshape(()),
            q_starts=decode.query_start_loc,
            kv_lens=decode.seq_lens,
            page_table=decode.block_table,
            max_q_len=decode.max_query_len,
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
        if self._fp8:
            stored = cache.view(torch.uint8).index_select(0, piece.pages).view(self._fp8)
            latent = (stored.float() * k_scale).to(self._dtype).flatten(0, 1)
        else:
            latent = cache.index_select(0, piece.pages).flatten(0, 1)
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
        return self._prefill(
            q,
            k=k,
            v=v,
            ahead=q.shape[0] if piece.is_earlier else 0,
            q_starts=piece.q_starts,
            kv_starts=piece.kv_starts,
            kv_lens=piece.kv_lens,
            max_q_len=piece.max_query_len,
            out=out,
            lse=True,
        )
