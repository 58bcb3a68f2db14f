"""Quantized caches with a step for each token and head, each beside the same call on bf16."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import treadle
from benchmarks.case import Cases, Options, Run, Setup, Workload
from benchmarks.problem import Problem, relative_error
from benchmarks.sets.decode import uniform
from benchmarks.variants import CAUSAL


@dataclass(frozen=True)
class Format:
    #: uint8 holds two int4.
    dtype: torch.dtype
    greatest: float
    groups: int = 1

    def quantize(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """What is stored, and its steps."""
        grouped = rows.float().unflatten(-1, (self.groups, -1))
        steps = grouped.abs().amax(-1) / self.greatest
        stored = (grouped / steps[..., None]).flatten(-2)
        if self.dtype == torch.uint8:
            nibbles = stored.round().clamp(-8, 7).to(torch.int8).view(torch.uint8) & 15
            return nibbles[..., ::2] | nibbles[..., 1::2] << 4, steps
        return (stored if self.dtype.is_floating_point else stored.round()).to(self.dtype), steps

    def meaning(self, stored: Tensor, steps: Tensor) -> Tensor:
        if self.dtype == torch.uint8:
            stored = (torch.stack((stored << 4, stored), -1).view(torch.int8) >> 4).flatten(-2)
        return (stored.float().unflatten(-1, (self.groups, -1)) * steps[..., None]).flatten(-2)

    def rounded(self, rows: Tensor) -> Tensor:
        return self.meaning(*self.quantize(rows))


FORMATS = {
    "int8": Format(torch.int8, 127),
    "e4m3": Format(torch.float8_e4m3fn, 448),
    "int4": Format(torch.uint8, 7.5),
    "int4-groups-of-32": Format(torch.uint8, 7.5, groups=4),
}
LATENT = Format(torch.float8_e4m3fn, 448, groups=4)


def _run(wide: Problem, exact: Problem, cache: dict[str, Tensor], options: Options) -> Run:
    """The call of `wide` on this cache, which means the K and V of `exact`."""
    out = wide.q.new_full((*wide.q.shape[:2], wide.v.shape[2]), math.nan)
    arguments = {**wide.pages, **cache, **wide.variant.arguments, **options}
    call = partial(treadle.attention, wide.dense(wide.q), **arguments, out=wide.dense(out))
    return Run(call, exact.error)


def _beside_bf16(wide: Problem, form: Format) -> Workload:
    def subject(options: Options) -> Run:
        cache = {}
        for name in "kv":
            cache[name], cache[f"{name}_steps"] = form.quantize(wide.pages[name])
        exact = replace(wide, k=form.rounded(wide.k), v=form.rounded(wide.v))
        return _run(wide, exact, cache, options)

    return Workload({"treadle": subject, "bf16": partial(wide.treadle, keys="paged")})


def _decode(form: Format, batch: int, keys: int, setup: Setup) -> Workload:
    return _beside_bf16(uniform(setup, batch, keys), form)


def _prefill(form: Format, setup: Setup) -> Workload:
    wide = Problem.llama3(setup, CAUSAL)
    return replace(_beside_bf16(wide, form), flops=wide.flops)


def latent_cache(pages: Tensor) -> dict[str, Tensor]:
    """DeepSeek's tokens of 656 bytes, as the arguments of `treadle.attention`."""
    parts = *LATENT.quantize(pages[..., :512]), pages[..., 512:]
    tokens = torch.cat([part.view(torch.uint8) for part in parts], -1)
    views = zip(tokens.split([512, 16, 128], -1), parts, strict=True)
    k, steps, rest = (view.view(part.dtype) for view, part in views)
    return {"k": k, "v": k, "k_steps": steps, "v_steps": steps, "k_rest": rest}


def _latent(heads: int, setup: Setup) -> Workload:
    batch = setup.size(128)
    wide = Problem.latent(setup, [1] * batch, [setup.size(4096)] * batch, heads)
    wide = replace(wide, page_size=64)

    def subject(options: Options) -> Run:
        k = torch.cat((LATENT.rounded(wide.k[..., :512]), wide.k[..., 512:]), -1)
        exact = replace(wide, k=k, v=k[..., :512])
        return _run(wide, exact, latent_cache(wide.pages["k"]), options)

    return Workload({"treadle": subject, "bf16": partial(wide.treadle, keys="paged")})


def _write(form: Format, setup: Setup) -> Workload:
    tokens = setup.size(32768)
    k, v = setup.random(2, tokens, 8, 128)
    slots = torch.randperm(tokens, device=setup.device)

    def write(caches: Tensor, options: Options, **steps: Any) -> None:
        target = options.get("target")
        treadle.write_cache(k, v, caches[0], caches[1], slots, target=target, **steps)

    def subject(options: Options) -> Run:
        stored, steps = (torch.zeros_like(x) for x in form.quantize(torch.stack((k, v))))
        caches, (k_steps, v_steps) = (x.unflatten(1, (-1, 16)) for x in (stored, steps))

        def error(_: None) -> float:
            # A tie may round either way, so it is the distance to the input that must agree.
            rows = torch.stack((k, v)).double()
            found = relative_error(form.meaning(stored, steps)[:, slots], rows)
            return abs(found / relative_error(form.rounded(rows), rows) - 1)

        return Run(partial(write, caches, options, k_steps=k_steps, v_steps=v_steps), error)

    def bf16(options: Options) -> Run:
        caches = k.new_zeros(2, tokens // 16, 16, 8, 128)
        call = partial(write, caches, options)
        rows = torch.stack((k, v)).double()
        return Run(call, lambda _: relative_error(caches.flatten(1, 2)[:, slots], rows))

    return Workload({"treadle": subject, "bf16": bf16})


def cases() -> Cases:
    found: Cases = {}
    for name, form in FORMATS.items():
        found[f"{name}-64x4096"] = partial(_decode, form, 64, 4096)
    for name in "int8", "int4":
        found[f"{name}-1x4096"] = partial(_decode, FORMATS[name], 1, 4096)
        found[f"{name}-prefill"] = partial(_prefill, FORMATS[name])
        found[f"{name}-write"] = partial(_write, FORMATS[name])
    found["latent-16-heads"] = partial(_latent, 16)
    return found
