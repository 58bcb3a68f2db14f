"""An MLA layer's cache in each of its formats: how it is declared, written and read back."""

import torch
from torch import Tensor

import treadle
from treadle._compose import Parameter
from treadle._dtypes import dtype_name
from treadle.vllm._caches import FP8_DTYPES
from treadle.vllm._serving import Need, decline, example, need_of

#: vLLM's name for DeepSeek's token.
PACKED = "fp8_ds_mla"
#: Of its latent channels, their steps, and its rotated channels.
PACKED_BYTES = 512, 16, 128
# Each group of 128 latent channels is passed as a head.
_PACK = """
transform write_latent(
    latent: ragged bf16[4, 128], rotated: ragged bf16[1, 64], slots: ragged index[],
    k: paged e4m3[4, 128], k_steps: paged f32[4], k_rest: paged bf16[1, 64]) {
  let step = max(row_max(abs(latent)), 1e-20) / 448
  k[slots]       <- quantize(latent, step)
  k_steps[slots] <- step
  k_rest[slots]  <- rotated
}"""


class PlainCache:
    """`[pages, page_size, channels]` in the model's dtype, or in fp8 with one scale."""

    def __init__(self, name: str, dtype: torch.dtype, latent: int, rotated: int) -> None:
        self._dtype, self._fp8, self._dims = dtype, FP8_DTYPES.get(name), (latent, rotated)
        #: What multiplies the scores and the output.
        self.factor = " * step" if self._fp8 else ""

    def parameters(self) -> list[Parameter]:
        element = dtype_name(self._fp8 or self._dtype, "kv_cache")
        return [Parameter("k", f"paged {element}[1, D]", None), Parameter("step", "f32[]", None)]

    def arguments(self, cache: Tensor, scale: Tensor) -> dict[str, Tensor]:
        return {"k": cache.unsqueeze(2), "step": scale.reshape(())}

    def need_to_write(self, scale: Tensor) -> Need:
        rows = example(1, 1, sum(self._dims), dtype=self._dtype)
        cache = example(*rows.shape, dtype=self._fp8 or self._dtype)
        slots = example(1, dtype=torch.int64)
        return need_of(self.write, *rows.split(self._dims, -1), cache, slots, scale.cpu())

    def write(
        self, latent: Tensor, rotated: Tensor, cache: Tensor, slots: Tensor, scale: Tensor
    ) -> None:
        cache = (cache.view(self._fp8) if self._fp8 else cache).unsqueeze(2)
        step = scale if self._fp8 else None
        if rotated.shape[-1] == 0:
            treadle.write_cache(latent, None, cache, None, slots, k_scale=step)
        else:
            left, right = cache.split(self._dims, -1)
            treadle.write_cache(latent, rotated, left, right, slots, k_scale=step, v_scale=step)

    def read(self, cache: Tensor, pages: Tensor, scale: Tensor) -> Tensor:
        """What these pages mean, in the model's dtype."""
        if not self._fp8:
            return cache.index_select(0, pages)
        stored = cache.view(torch.uint8).index_select(0, pages).view(self._fp8)
        return (stored.float() * scale).to(self._dtype)


class PackedCache:
    """The same methods for `[pages, page_size, 656]`. Its steps take the place of the scale."""

    factor = ""

    def __init__(self, dtype: torch.dtype, latent: int, rotated: int) -> None:
        decline(
            tokens_of_656_bytes_for_a_model_in_f16=dtype != torch.bfloat16,
            tokens_of_656_bytes_for_other_dims_than_512_and_64=(latent, rotated) != (512, 64),
        )
        self._pack = treadle.compile(_PACK)

    def parameters(self) -> list[Parameter]:
        types = {"k": "e4m3[1, 512]", "k_steps": "f32[1, 4]", "k_rest": "bf16[1, 64]"}
        return [Parameter(name, f"paged {text}", None) for name, text in types.items()]

    def arguments(self, cache: Tensor, scale: Tensor) -> dict[str, Tensor]:
        k, steps, rest = cache.unsqueeze(2).split(PACKED_BYTES, -1)
        return {
            "k": k.view(torch.float8_e4m3fn),
            "k_steps": steps.view(torch.float32),
            "k_rest": rest.view(torch.bfloat16),
        }

    def need_to_write(self, scale: Tensor) -> Need:
        return Need(_PACK)

    def write(
        self, latent: Tensor, rotated: Tensor, cache: Tensor, slots: Tensor, scale: Tensor
    ) -> None:
        k, steps, rest = self.arguments(cache, scale).values()
        latent, k = (x.squeeze(-2).unflatten(-1, (4, 128)) for x in (latent, k))
        self._pack(latent, rotated, slots, k, steps.squeeze(2), rest)

    def read(self, cache: Tensor, pages: Tensor, scale: Tensor) -> Tensor:
        k, steps, rest = self.arguments(cache.index_select(0, pages), scale).values()
        latent = k.float().unflatten(-1, (4, 128)) * steps[..., None]
        return torch.cat((latent.flatten(-2).to(rest.dtype), rest), -1).squeeze(2)


def latent_cache(
    name: str, dtype: torch.dtype, latent: int, rotated: int
) -> PlainCache | PackedCache:
    if name == PACKED:
        return PackedCache(dtype, latent, rotated)
    return PlainCache(name, dtype, latent, rotated)
