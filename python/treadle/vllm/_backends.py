"""What vLLM asks of a back end before it builds a model."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from treadle._attention_spec import AttentionSpec
from treadle.vllm._attention import TreadleImpl
from treadle.vllm._caches import FP8_DTYPES, STEPPED
from treadle.vllm._latent_cache import PACKED, PACKED_BYTES
from treadle.vllm._metadata import TreadleMetadataBuilder
from treadle.vllm._mla import TreadleMLAImpl, TreadleSparseImpl
from treadle.vllm._mla_metadata import TreadleMLAMetadataBuilder, TreadleSparseMetadataBuilder

_UNQUANTIZED = "auto", "float16", "bfloat16"


class _Common(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Any size works, but vLLM gives windowed layers the least one, and small ones are slow."""
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8


class TreadleBackend(_Common):
    supported_kv_cache_dtypes: ClassVar = [*_UNQUANTIZED, *FP8_DTYPES, *STEPPED]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[TreadleImpl]:
        return TreadleImpl

    @staticmethod
    def get_builder_cls() -> type[TreadleMetadataBuilder]:
        return TreadleMetadataBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        """Later releases of vLLM ask for neither this nor the order, and use this shape."""
        stepped = STEPPED.get(cache_dtype_str)
        size = stepped.bytes(head_size) if stepped else 2 * head_size
        return num_blocks, num_kv_heads, block_size, size

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """They ask this, which makes room for the steps."""
        stepped = STEPPED.get(spec.kv_quant_mode.name.lower())
        if stepped is None:
            return spec
        return dataclasses.replace(spec, state_content_bytes=stepped.bytes(spec.head_size))

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """Any order works, so it is the one that the user or a KV connector has asked for."""
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        if get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        cache = FP8_DTYPES.get(kv_cache_dtype or "", dtype)
        spec = AttentionSpec(heads=1, dim=head_size, dtype=dtype, kv_dtype=cache, kv_layout="paged")
        return spec.why_unsupported(device=None)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class TreadleMLABackend(_Common):
    # vLLM's layer views every other 8-bit cache as e4m3.
    supported_kv_cache_dtypes: ClassVar = [*_UNQUANTIZED, PACKED, "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type[TreadleMLAImpl]:
        return TreadleMLAImpl

    @staticmethod
    def get_builder_cls() -> type[TreadleMLAMetadataBuilder]:
        return TreadleMLAMetadataBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, block_size, sum(PACKED_BYTES) if cache_dtype_str == PACKED else head_size

    @classmethod
    def is_mla(cls) -> bool:
        return True


class TreadleSparseBackend(TreadleMLABackend):
    @staticmethod
    def get_impl_cls() -> type[TreadleSparseImpl]:
        return TreadleSparseImpl

    @staticmethod
    def get_builder_cls() -> type[TreadleSparseMetadataBuilder]:
        return TreadleSparseMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """vLLM's indexer takes no other, and its cache has the same pages."""
        return [64]

    @classmethod
    def is_sparse(cls) -> bool:
        return True
