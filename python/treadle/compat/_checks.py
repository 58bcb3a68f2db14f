"""Checks that the stand-ins share."""

from typing import Any

import torch

from treadle._errors import ArgumentError, UnsupportedError


def expect_shape(name: str, tensor: torch.Tensor, *shape: int | None) -> None:
    """None stands for any size."""
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"'{name}' must be a tensor, not {type(tensor).__name__}")
    if tensor.ndim != len(shape) or any(
        size is not None and size != actual
        for size, actual in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ArgumentError(f"'{name}' must have shape [{wanted}], but has {list(tensor.shape)}")


def split_heads(name: str, tensor: torch.Tensor, heads: int = -1, dim: int = -1) -> torch.Tensor:
    """`[tokens, heads x dim]` as a view `[tokens, heads, dim]`, given one of the two sizes."""
    expect_shape(name, tensor, None, None)
    known = max(heads, dim)
    if known <= 0 or tensor.shape[1] % known:
        raise ArgumentError(f"'{name}' has {tensor.shape[1]} columns, no multiple of {known}")
    return tensor.unflatten(1, (heads, dim))


def refuse_if_set(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value:
            raise UnsupportedError(f"'{name}' is {value}, which is not supported")
