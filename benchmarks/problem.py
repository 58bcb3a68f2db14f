"""An attention problem: its data in each layout, Treadle's calls on it, and its oracle."""

import math
import random
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import treadle
from benchmarks.case import Options, Run, Setup
from benchmarks.variants import CAUSAL, FULL, Variant
from treadle._flex import _write
from treadle._trace import traced


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Of the worst row, by Euclidean norm. Infinite if anything is NaN."""
    errors = (actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return errors.nan_to_num(math.inf, math.inf).max().item()


@dataclass(frozen=True)
class Problem:
    """Requests packed end to end: q, k and v are `[tokens, heads, dim]`."""

    setup: Setup
    q: Tensor
    k: Tensor
    v: Tensor
    q_lens: list[int]
    kv_lens: list[int]
    variant: Variant = FULL
    page_size: int = 16

    @staticmethod
    def random(
        setup: Setup,
        q_lens: list[int],
        kv_lens: list[int],
        variant: Variant = FULL,
        heads: tuple[int, int] = (32, 8),
        dim: int = 128,
    ) -> "Problem":
        q = setup.random(sum(q_lens), heads[0], dim)
        k, v = (setup.random(sum(kv_lens), heads[1], dim) for _ in "kv")
        return Problem(setup, q, k, v, q_lens, kv_lens, variant)

    @staticmethod
    def llama3(setup: Setup, variant: Variant) -> "Problem":
        lengths = [setup.size(8192)] * 2
        return Problem.random(setup, lengths, lengths, variant)

    @staticmethod
    def latent(setup: Setup, q_lens: list[int], kv_lens: list[int], heads: int) -> "Problem":
        """MLA: V is the first 512 of K's 576 channels."""
        q, k = setup.random(sum(q_lens), heads, 576), setup.random(sum(kv_lens), 1, 576)
        variant = CAUSAL if max(q_lens) > 1 else FULL
        return Problem(setup, q, k, k[..., :512], q_lens, kv_lens, variant)

    def requests(self, part: slice) -> "Problem":
        first, last, _ = part.indices(len(self.q_lens))
        rows = slice(sum(self.q_lens[:first]), sum(self.q_lens[:last]))
        keys = slice(sum(self.kv_lens[:first]), sum(self.kv_lens[:last]))
        q, k, v = self.q[rows], self.k[keys], self.v[keys]
        return replace(self, q=q, k=k, v=v, q_lens=self.q_lens[part], kv_lens=self.kv_lens[part])

    def with_cache_dtype(self, dtype: torch.dtype) -> "Problem":
        return replace(self, k=self.k.to(dtype), v=self.v.to(dtype))

    @property
    def values_in_keys(self) -> bool:
        return self.v.data_ptr() == self.k.data_ptr()

    @property
    def cache_bytes(self) -> int:
        return self.k.nbytes + (0 if self.values_in_keys else self.v.nbytes)

    @property
    def flops(self) -> float:
        """Of the visible pairs. A causal mask counts as half, as is customary."""
        pairs = 0.0
        for rows, keys in set(zip(self.q_lens, self.kv_lens, strict=True)):
            alike = list(zip(self.q_lens, self.kv_lens, strict=True)).count((rows, keys))
            pairs += alike * self._visible_pairs(rows, keys)
        return 2 * pairs * self.q.shape[1] * (self.k.shape[2] + self.v.shape[2])

    def _visible_pairs(self, rows: int, keys: int) -> float:
        if self.variant.mask_mod is None:
            return rows * keys
        if self.variant.arguments.keys() == {"causal"}:
            return rows * keys - rows * rows / 2
        j = torch.arange(keys, device=self.setup.device)
        return self.variant.sees(j[0], j[:1], j[keys - rows :], j).sum().item()

    def dense(self, tensor: Tensor) -> Tensor:
        """As `[batch, seq, heads, dim]`. The requests must be equally long."""
        return tensor.unflatten(0, (len(self.q_lens), -1))

    @cached_property
    def pages(self) -> dict[str, Tensor]:
        """The cache on shuffled pages. Slots past a request's end hold NaN."""
        counts = [math.ceil(length / self.page_size) for length in self.kv_lens]
        order = torch.randperm(sum(counts), dtype=torch.int32)
        table = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), batch_first=True)
        slots = (table[..., None] * self.page_size + torch.arange(self.page_size)).flatten(1)
        live = torch.arange(slots.shape[1]) < torch.tensor(self.kv_lens)[:, None]
        slots = slots[live].to(self.setup.device)

        def scatter(rows: Tensor) -> Tensor:
            # All bits set is NaN in every float type, and indexing has no fp8 form.
            raw = rows.view(torch.int32)
            pool = raw.new_full((len(order) * self.page_size, *raw.shape[1:]), -1)
            pool[slots] = raw
            return pool.view(rows.dtype).unflatten(0, (-1, self.page_size))

        k = scatter(self.k)
        return {
            "k": k,
            "v": k[..., : self.v.shape[2]] if self.values_in_keys else scatter(self.v),
            "page_table": table.to(self.setup.device),
            "kv_lens": self.setup.indices(self.kv_lens),
        }

    def starts(self, lengths: list[int]) -> Tensor:
        return self.setup.indices([0, *accumulate(lengths)])

    def treadle(self, options: Options, queries: str = "dense", keys: str = "dense") -> Run:
        dtype = self.q.dtype if self.q.itemsize == 2 else torch.bfloat16
        out = self.q.new_full((*self.q.shape[:2], self.v.shape[2]), math.nan, dtype=dtype)
        arguments: dict[str, Any] = dict(self.variant.arguments)
        if queries == "dense":
            arguments |= {"q": self.dense(self.q), "out": self.dense(out)}
        else:
            starts = self.starts(self.q_lens)
            arguments |= {"q": self.q, "out": out, "q_starts": starts}
            arguments["max_q_len"] = max(self.q_lens)
        if keys == "dense":
            arguments |= {"k": self.dense(self.k), "v": self.dense(self.v)}
        elif keys == "ragged":
            arguments |= {"k": self.k, "v": self.v, "kv_starts": self.starts(self.kv_lens)}
        else:
            arguments |= self.pages
        if self.variant.traced:
            spec, captured = self._traced()
            return Run(
                partial(treadle.compile(spec, **options), **arguments, **captured), self.error
            )
        if self.variant.keep:
            return Run(partial(treadle.compile(self._spec(), **options), **arguments), self.error)
        return Run(partial(treadle.attention, **arguments, **options), self.error)

    def _traced(self) -> tuple[str, dict[str, Any]]:
        """The spec of `treadle.flex_attention`, which takes no schedule, and its arguments."""
        q, k, v = (self.dense(x).transpose(1, 2) for x in (self.q, self.k, self.v))
        score_mod, mask_mod = self.variant.score_mod, self.variant.mask_mod
        spec = treadle.spec_of(treadle.flex_attention, q, k, v, score_mod, mask_mod=mask_mod)
        functions, tensors = traced(_write, q.device, True, score_mod, mask_mod, None)
        captured = {each.name: each.value for each in functions.parameters(tensors)}
        return spec, {"scale": q.shape[-1] ** -0.5, **captured}

    def _spec(self) -> str:
        q, k, v = (f"dense bf16[{x.shape[1]}, {x.shape[2]}]" for x in (self.q, self.k, self.v))
        clause = "score" if self.variant.softmax else "weights"
        return (
            f"attention masked(q: {q}, k: {k}, v: {v}, {self.variant.parameters}) -> bf16 {{\n"
            f"  keep {self.variant.keep}\n  {clause} {self.variant.score}\n}}\n"
        )

    def error(self, out: Tensor) -> float:
        """Against f64, on sampled rows of sampled requests. Every row must be finite."""
        out = out.reshape(*self.q.shape[:2], -1)
        if not out.isfinite().all():
            return math.inf
        draw = random.Random(0)
        batch = len(self.q_lens)
        errors = []
        for request in {0, batch - 1, draw.randrange(batch)}:
            length = self.q_lens[request]
            rows = sorted({0, length - 1, *(draw.randrange(length) for _ in range(30))})
            actual = out[sum(self.q_lens[:request]) :][rows]
            expected = self.requests(slice(request, request + 1)).expected(request, rows)
            errors.append(relative_error(actual, expected))
        return max(errors)

    def expected(self, request: int, rows: list[int]) -> Tensor:
        """These rows of a problem with one request."""
        (q_len, heads, dim), (kv_len, kv_heads, _) = self.q.shape, self.k.shape
        q = self.q[rows].double().unflatten(1, (kv_heads, -1))
        scores = torch.einsum("ihgd,jhd->hgij", q, self.k.double()).flatten(0, 1) / math.sqrt(dim)
        h = torch.arange(heads, device=q.device)[:, None, None]
        i = torch.tensor(rows, device=q.device)[:, None] + (kv_len - q_len)
        j = torch.arange(kv_len, device=q.device)
        if self.variant.score_mod:
            scores = self.variant.score_mod(scores, request, h, i, j)
        if self.variant.mask_mod:
            hidden = -math.inf if self.variant.softmax else 0
            seen = self.variant.sees(j.new_tensor(request), h.flatten(), i.flatten(), j)
            scores = scores.where(seen, hidden)
        weights = scores.softmax(-1) if self.variant.softmax else scores
        weights = weights.unflatten(0, (kv_heads, -1))
        return torch.einsum("hgij,jhd->ihgd", weights, self.v.double()).flatten(1, 2)
