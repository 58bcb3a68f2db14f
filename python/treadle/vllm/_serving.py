"""What the two kinds of layer share: declining at start-up, and compiling then."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

import treadle
from treadle._native import EIGHT_BITS

# vLLM prints only what the loggers under its own name say.
_logger = init_logger("vllm.treadle")


class Need(NamedTuple):
    """A kernel that a layer may call."""

    spec: str
    #: If its code depends on that.
    page_size: int | None = None

    def traits(self) -> dict[str, Any]:
        return {"page_size": self.page_size} if self.page_size else {}

    def workspace_bound(self, **gpu: Any) -> int:
        """Without 8-bit copies. They grow with the call, which then takes Treadle's own memory."""
        exact = treadle.compile(self.spec.replace(EIGHT_BITS, ""))
        return exact.workspace_bound(**gpu, **self.traits())


#: By spec, enough for any call. `prepare` fills it.
_workspace_bytes: dict[str, int] = {}


class Call:
    """An attention kernel, with the arguments that never change."""

    def __init__(self, spec: str, constants: dict[str, Any]) -> None:
        self.spec, self._kernel, self._constants = spec, treadle.compile(spec), constants

    def __call__(self, q: Tensor, **arguments: Any) -> Any:
        # Treadle would give each of vLLM's many graphs a workspace. They share PyTorch's pool.
        size = _workspace_bytes.get(self.spec)
        workspace = q.new_empty(size, dtype=torch.uint8) if size else None
        return self._kernel(q=q, workspace=workspace, **self._constants, **arguments)


def decline(**features: Any) -> None:
    """Each keyword names a feature, and its value says whether the model uses it."""
    used = [name.replace("_", " ") for name, is_used in features.items() if is_used]
    if used:
        raise treadle.UnsupportedError(
            f"Treadle cannot serve {' or '.join(used)}; choose another --attention-backend"
        )


def check_engine(unknown_arguments: dict[str, Any]) -> None:
    """Declines what vLLM's own questions to a back end do not cover."""
    config = get_current_vllm_config()
    parallel, model = config.parallel_config, config.model_config
    decline(
        prefill_context_parallelism=parallel.prefill_context_parallel_size > 1,
        reference_sliding_windows=getattr(model, "rswa_window", None) is not None,
        diffusion_language_models=getattr(model, "is_diffusion", False),
    )
    for name, value in unknown_arguments.items():
        if value is not None:
            raise treadle.UnsupportedError(
                f"Treadle cannot serve a layer with the argument '{name}'; "
                "choose another --attention-backend"
            )


def need_of(function: Any, /, *args: Any, **kwargs: Any) -> Need:
    """Of a call of Treadle on small host tensors, which stand for the layer's."""
    return Need(treadle.spec_of(function, *args, **kwargs))


def example(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def prepare(config: Any, names: Sequence[str], page_size: int, device: torch.device) -> None:
    """Compiles and loads all that these layers need.

    vLLM asks for one group of layers after another. So that all compile at once, the first group
    takes along the others whose heads are alike, since those get pages of the same size.
    """
    layers = config.compilation_config.static_forward_context
    kinds = {(layers[name].num_kv_heads, layers[name].head_size) for name in names}
    needs: set[Need] = set()
    for layer in layers.values():
        impl: Any = getattr(layer, "impl", None)
        if hasattr(impl, "treadle_needs") and (layer.num_kv_heads, layer.head_size) in kinds:
            needs.update(impl.treadle_needs(layer, page_size, device))

    def prepare_one(need: Need) -> int:
        treadle.compile(need.spec).prepare_all(device=ordinal, **need.traits())
        return need.workspace_bound(device=ordinal)

    ordinal = torch.cuda.current_device() if device.type == "cuda" else None
    before, start = treadle.stats(), time.perf_counter()
    with ThreadPoolExecutor(len(needs)) as pool:
        for need, size in zip(needs, pool.map(prepare_one, needs), strict=True):
            _workspace_bytes[need.spec] = max(size, _workspace_bytes.get(need.spec, 0))
    after = treadle.stats()
    compiled, read = after.compiles - before.compiles, after.disk_hits - before.disk_hits
    if compiled or read:
        _logger.info(
            "Treadle %s compiled %d kernels and read %d from its cache in %.2f s",
            *(treadle.__version__, compiled, read, time.perf_counter() - start),
        )
