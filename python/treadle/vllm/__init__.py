"""Treadle as vLLM's attention back end: `--attention-backend CUSTOM`. See docs/vllm.md."""

from typing import Any

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point `vllm.general_plugins`."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # Installing Treadle must not take the name from another plugin.
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")


def __getattr__(name: str) -> Any:
    """vLLM has one name for a plugin's back end, and wants other classes for MLA."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none

    from treadle.vllm._backends import TreadleBackend, TreadleMLABackend, TreadleSparseBackend

    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if not model or not model.use_mla:
        return TreadleBackend
    is_sparse = hasattr(model.hf_text_config, "index_topk")
    return TreadleSparseBackend if is_sparse else TreadleMLABackend
