"""An attention layer other than MLA: its spec, its cache write and its call."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import treadle
from treadle._compose import Parameter, attention_text, table
from treadle._dtypes import dtype_name
from treadle._native import AHEAD, ALIBI, BEHIND, CAUSAL, CAUSAL_ALIBI, SINKS, SOFTCAP
from treadle.vllm._caches import FP8_DTYPES, STEPPED, hadamard
from treadle.vllm._clauses import all_clauses, clauses_of, with_own
from treadle.vllm._metadata import Mask, TreadleMetadata
from treadle.vllm._serving import Call, Need, check_engine, decline, example, need_of
from treadle.vllm._shards import Shard

_IN_SPAN = "spans[0, q.start + q.row] <= k.pos <= spans[1, q.start + q.row]"


class TreadleImpl(AttentionImpl[TreadleMetadata]):
    supports_dcp = can_return_lse_for_decode = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **others: Any,
    ) -> None:
        check_engine(others)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.logits_soft_cap = float(scale), logits_soft_cap
        self.alibi_slopes, self.use_alibi_sqrt = alibi_slopes, use_alibi_sqrt
        self.window, self.sinks, self.kv_cache_dtype = sliding_window, sinks, kv_cache_dtype
        self.attn_type, self.kv_sharing_target_layer_name = attn_type, kv_sharing_target_layer_name
        self._is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._fp8 = None if self._is_encoder else FP8_DTYPES.get(kv_cache_dtype)
        self._stepped = None if self._is_encoder else STEPPED.get(kv_cache_dtype)

        self._is_batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        config = get_current_vllm_config()
        # A connector may regroup the tokens of pages, as if each token's bytes lay together.
        decline(KV_connectors_on_a_cache_with_steps=self._stepped and config.kv_transfer_config)
        self._entries, self._multiplies_bytes = all_clauses(config), False
        self._rotation = None
        if self._stepped and self._stepped.element == "i4":
            dtype, device = config.model_config.dtype, config.device_config.device
            self._rotation = hadamard(head_size, dtype, device)
        self._model_has_spans = config.model_config.is_mm_prefix_lm
        self._may_look_ahead = attn_type != AttentionType.DECODER or (
            config.attention_config.use_non_causal
        )
        self._shard = None
        if self.dcp_world_size > 1 and not self._is_encoder:
            decline(cross_attention_with_context_parallelism=attn_type != AttentionType.DECODER)
            run = config.parallel_config.cp_kv_cache_interleave_size
            self._shard = Shard(self.dcp_rank, self.dcp_world_size, run)
        self._calls: dict[Mask, Call] = {}

    def treadle_needs(self, layer: Any, page_size: int, device: torch.device) -> list[Need]:
        cache_dtype = self._fp8 or layer.dtype
        decline(
            values_of_another_head_size=layer.head_size_v != self.head_size,
            a_cache_of_another_16_bit_dtype=not (self._fp8 or self._stepped or self._is_encoder)
            and layer.kv_cache_torch_dtype != cache_dtype,
        )
        masks = [Mask.BIDIRECTIONAL] if self._may_look_ahead else []
        if self.attn_type == AttentionType.DECODER:
            has_spans = self._model_has_spans and layer.use_mm_prefix
            masks += [Mask.CAUSAL, Mask.SPANS] if has_spans else [Mask.CAUSAL]
        pages = None if self._is_encoder else page_size
        for mask in masks:
            if mask not in self._calls:  # A graph may hold the tables of one made before.
                self._calls[mask] = self._call(layer, mask, device)
        needs = [Need(call.spec, pages) for call in self._calls.values()]
        if self._is_encoder:
            return needs
        k = example(1, self.num_kv_heads, self.head_size, dtype=layer.dtype)
        size, dtype = 2 * self.head_size, cache_dtype
        if self._stepped:
            size, dtype = self._stepped.bytes(self.head_size), torch.uint8
        cache = example(1, self.num_kv_heads, page_size, size, dtype=dtype)
        scales = {name: x.cpu() for name, x in self._scales(layer).items()}
        slots = example(1, dtype=torch.int64)
        return [*needs, need_of(self._write, k, k, cache, slots, scales)]

    def _scales(self, layer: Any) -> dict[str, Tensor]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self._fp8 else {}

    def _keep(self, layer: Any, mask: Mask, parameters: list[Parameter]) -> str:
        conditions = [] if mask is Mask.BIDIRECTIONAL else [CAUSAL]
        if self._shard and mask is Mask.BIDIRECTIONAL:
            conditions.append("k.pos < k.len")
        if self.window is not None:
            parameters.append(Parameter("window", "i32", self.window))
            conditions.append(f"{BEHIND} < window")
            conditions += [f"{AHEAD} < window"] if mask is Mask.BIDIRECTIONAL else []
        keep = " and ".join(conditions) or "true"
        if mask is not Mask.SPANS:
            return keep
        parameters.append(Parameter("spans", "i32[2, _]", None))
        is_clamped = self.window is not None and layer.mm_prefix_clamp_sliding_window
        in_span = _IN_SPAN + (f" and {BEHIND} < window" if is_clamped else "")
        return f"({keep}) or ({in_span}{' and k.pos < k.len' if self._shard else ''})"

    def _score(
        self, mask: Mask, factor: str, device: torch.device, parameters: list[Parameter]
    ) -> str:
        parameters.append(Parameter("scale", "f32", self.scale))
        score = "dot(q, k) * scale" + factor
        if self.logits_soft_cap:
            parameters.append(Parameter("cap", "f32", self.logits_soft_cap))
            score = SOFTCAP.format(score, "cap")
        if self.alibi_slopes is None:
            return score
        slopes = torch.as_tensor(self.alibi_slopes, dtype=torch.float32, device=device)
        slopes = self._shard.of_all_heads(slopes, 0) if self._shard else slopes
        parameters.append(table("slopes", slopes, "HQ"))
        if self.use_alibi_sqrt:
            return f"{score} - slopes[q.head] * sqrt(max({BEHIND}, 0))"
        return (CAUSAL_ALIBI if mask is Mask.CAUSAL else ALIBI).format(score, "slopes[q.head]")

    def _call(self, layer: Any, mask: Mask, device: torch.device) -> Call:
        """Numbers are arguments, so that layers that differ only in them share their code."""
        dtype, dim = dtype_name(layer.dtype, "dtype"), self.head_size
        storage = "ragged" if self._is_encoder else "paged"
        element = self._stepped.element if self._stepped else dtype_name(self._fp8 or dtype, "k")
        cached = f"{storage} {element}[{self.num_kv_heads}, D]"
        parameters = [Parameter("q", f"ragged {dtype}[HQ, D]", None)]
        parameters += [Parameter(name, cached, None) for name in "kv"]
        if self._stepped:
            steps = f"paged f32[{self.num_kv_heads}]"
            parameters += [Parameter(name, steps, None) for name in ("k_steps", "v_steps")]

        factors = {"k_scale": "", "v_scale": ""}
        for name, x in self._scales(layer).items():
            axes = str(x.numel()) if x.ndim else ""
            parameters.append(table(name, x, axes)._replace(value=None))
            factors[name] = f" * {name}" + (f"[min(k.head, {axes} - 1)]" if axes else "")
        keep = self._keep(layer, mask, parameters)
        score = self._score(mask, factors["k_scale"], device, parameters)

        shard, heads = self._shard, self.num_heads
        first_head = (get_tensor_model_parallel_rank() - (shard.rank if shard else 0)) * heads
        own, index = clauses_of(layer.layer_name, self._entries)
        self._multiplies_bytes = own.precision != "exact"
        clauses = own.of_precision() + (shard.coordinates(parameters) if shard else [])
        clauses += with_own(own, index, first_head, keep, score, parameters)
        if self.sinks is not None:
            parameters.append(table("sinks", self.sinks, str(heads))._replace(value=None))
            clauses.append(shard.sinks(heads) if shard else SINKS)
        if factors["v_scale"]:
            clauses.append("output out" + factors["v_scale"])
        text = attention_text(
            heads * (shard.ranks if shard else 1), dim, parameters, dtype, clauses
        )
        return Call(text, {name: value for name, _, value in parameters if value is not None})

    def _caches(self, kv_cache: Tensor) -> dict[str, Tensor]:
        """From `[pages, heads, page_size, 2 * dim]`."""
        if self._stepped:
            return self._stepped.views(kv_cache)
        stored = kv_cache.view(self._fp8) if self._fp8 else kv_cache
        k, v = stored.transpose(1, 2).split(self.head_size, -1)
        return {"k": k, "v": v}

    def _rotated(self, rows: Tensor) -> Tensor:
        """Q and K turn alike, which keeps their products."""
        return rows if self._rotation is None else rows @ self._rotation

    def _write(
        self, k: Tensor, v: Tensor, kv_cache: Tensor, slots: Tensor, scales: dict[str, Any]
    ) -> None:
        caches: dict[str, Any] = self._caches(kv_cache)
        treadle.write_cache(k, v, caches.pop("k"), caches.pop("v"), slots, **caches, **scales)

    def _page_table(self, step: TreadleMetadata, page_size: int) -> Tensor:
        """8-bit copies of K and V take room for every page that the table could name."""
        table = step.block_table
        if not self._multiplies_bytes or step.max_query_len == 1:
            return table
        if table.is_cuda and torch.cuda.is_current_stream_capturing():
            return table  # The graph may be replayed on longer requests.
        return table[:, : max(-(-step.max_seq_len // page_size), 1)]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._is_encoder or kv_cache.numel() == 0:
            return
        if key.shape[0] != slot_mapping.shape[0]:  # Either may be padded.
            tokens = min(key.shape[0], slot_mapping.shape[0])
            key, value, slot_mapping = key[:tokens], value[:tokens], slot_mapping[:tokens]
        self._write(self._rotated(key), value, kv_cache, slot_mapping, self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: TreadleMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        step = attn_metadata
        if step is None:  # vLLM is measuring the memory of the rest of the model.
            return output.zero_()
        mask = Mask.CAUSAL if step.mask is Mask.SPANS and not layer.use_mm_prefix else step.mask
        if mask not in self._calls:  # vLLM gave no sign of it at the start.
            self._calls[mask] = self._call(layer, mask, query.device)

        arguments: dict[str, Any] = self._scales(layer)
        if self._is_encoder:
            arguments |= {"k": key, "v": value, "kv_starts": step.query_start_loc}
        else:
            query, pages = self._rotated(query), self._page_table(step, kv_cache.shape[2])
            arguments |= {**self._caches(kv_cache), "page_table": pages, "kv_lens": step.seq_lens}
        if mask is Mask.SPANS:
            arguments["spans"] = step.spans
        if self.sinks is not None:
            arguments["sinks"] = self.sinks
        attend = functools.partial(
            self._calls[mask],
            q_starts=step.query_start_loc,
            max_q_len=step.max_query_len,
            batch_invariant=self._is_batch_invariant,
            **arguments,
        )
        if (shard := self._shard) is None:
            return attend(q=query, out=output)
        lengths = {"lengths": step.seq_lens, "kv_lens": shard.most_keys(step.seq_lens)}
        out, lse = attend(q=shard.of_all_heads(query, 1), lse=True, **lengths)
        return output.copy_(shard.join(out, lse))
