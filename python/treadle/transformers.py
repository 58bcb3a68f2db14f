"""Importing this module lets transformers' models take `attn_implementation="treadle"`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from treadle._compose import Parameter, attend, real, table
from treadle._errors import ArgumentError, SpecError, UnsupportedError
from treadle._session import tracing
from treadle._trace import Trace, Value, coordinates

#: Keywords that change the result in a way that this back end cannot follow.
_UNSUPPORTED = (
    "dropout",
    "output_attentions",
    "head_mask",
    "cu_seq_lens_q",
    "cache",
    "indices",
    "block_indices",
)


@dataclass(frozen=True)
class _Mask:
    """A mask as part of a spec, which is made once for all layers and takes no memory."""

    statements: list[str]
    keep: str
    parameters: list[Parameter]
    #: What transformers looks at when it is handed a mask that it had made before.
    shape: tuple[int, int, int, int]
    ndim = 4

    def contiguous(self) -> "_Mask":
        return self


def _offset(trace: Trace, name: str, index: Value, offset: int | torch.Tensor) -> Value:
    """An argument, since it changes at every step of decoding."""
    is_tensor = isinstance(offset, torch.Tensor)
    trace.parameters.append(real(name, offset) if is_tensor else Parameter(name, "i32", offset))
    return trace.let(f"{index.text} + {name}", "i32", natural=True)


def _pads_nothing(padding: torch.Tensor, keys: int) -> bool:
    capturing = padding.is_cuda and torch.cuda.is_current_stream_capturing()
    return not capturing and padding.shape[1] >= keys and bool(padding.all())


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: torch.Tensor | _Mask | None = None,
    **options: Any,
) -> torch.Tensor | _Mask:
    def as_tensor() -> torch.Tensor:
        always = {**options, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        return sdpa_mask(*sizes, mask_function, attention_mask, **always)

    if isinstance(attention_mask, _Mask):
        return attention_mask
    if tracing():
        return as_tensor()
    trace = Trace()
    request, head, row, column = coordinates(trace)
    query = _offset(trace, "q_offset", row, q_offset)
    key = _offset(trace, "kv_offset", column, kv_offset)
    try:
        keep = trace.run(mask_function, "bool", request, head, query, key)
    except SpecError:
        return as_tensor()
    if attention_mask is not None and not _pads_nothing(attention_mask, kv_offset + kv_length):
        keep += f" and {trace.read(attention_mask.bool(), [request, key]).text}"
    return _Mask(trace.statements, keep, trace.parameters, (batch_size, 1, q_length, kv_length))


def _pair_table(name: str, tensor: torch.Tensor, full: tuple[int, ...]) -> tuple[Parameter, str]:
    """A tensor that broadcasts to `[batch, heads, queries, keys]`, and how to read it."""
    tensor = tensor[..., : full[3]]
    if tensor.ndim != 4 or any(n not in (1, m) for n, m in zip(tensor.shape, full, strict=True)):
        raise ArgumentError(f"'{name}' of shape {list(tensor.shape)} does not fit {list(full)}")
    return table(name, tensor.expand(full)), f"{name}[request, q.head, q.row, k.pos]"


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | _Mask | None,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    for name in _UNSUPPORTED:
        given = options.get(name)
        if isinstance(given, torch.Tensor) or given:
            raise UnsupportedError(f"the treadle attention back end does not support '{name}'")
    if query.dtype not in (torch.bfloat16, torch.float16):
        raise ArgumentError(
            f"the model is in {query.dtype}; load it with dtype=torch.bfloat16 or torch.float16"
        )
    full = (*query.shape[:3], key.shape[2])
    parameters = [real("scale", query.shape[-1] ** -0.5 if scaling is None else scaling)]
    clauses, score = [], "dot(q, k) * scale"
    if softcap:
        parameters.append(real("cap", softcap))
        score = f"softcap({score}, cap)"
    added = {"position_bias": position_bias}

    if isinstance(attention_mask, _Mask):
        parameters += attention_mask.parameters
        clauses += [*attention_mask.statements, f"keep {attention_mask.keep}"]
    elif attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = f" and abs(q.pos - k.pos) < {sliding_window}" if sliding_window else ""
        clauses.append(f"keep {'k.pos <= q.pos' if causal else 'true'}{window}")
    elif attention_mask.dtype == torch.bool:
        parameter, element = _pair_table("attention_mask", attention_mask, full)
        parameters.append(parameter)
        clauses.append(f"keep {element}")
    else:
        added["attention_mask"] = attention_mask

    for name, tensor in added.items():
        if tensor is not None:
            parameter, element = _pair_table(name, tensor, full)
            parameters.append(parameter)
            score += f" + {element}"
    clauses.append(f"score {score}")
    if s_aux is not None:
        parameters.append(table("sinks", s_aux, "HQ"))
        clauses.append("weights softmax(sink = sinks[q.head])")
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return attend(q, k, v, clauses, parameters), None


AttentionInterface.register("treadle", _attend)
AttentionMaskInterface.register("treadle", _make_mask)
