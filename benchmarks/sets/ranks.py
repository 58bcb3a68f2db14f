"""Context parallelism, with one device playing the ranks of a ring in turn. Both passes."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import treadle
from benchmarks.case import Cases, Contender, Options, Run, Setup, Workload
from benchmarks.problem import Problem
from benchmarks.timing import Stopwatch
from benchmarks.variants import CAUSAL
from treadle.distributed._group import Group, Transfer
from treadle.distributed._keywords import KeywordVariant
from treadle.distributed._ring import Ring
from treadle.distributed._shards import joined, shard_of

_RANKS = 8
#: They follow each other with no pause, so that all run at the clock of a GPU under load.
_ROUNDS = 5

#: What each rank sent in each of its transfers, the last time that it ran.
_Mail = dict[tuple[int, int], Sequence[Tensor]]


class _Rank(Group):
    """A transfer is a copy on the device, and is timed apart."""

    def __init__(self, rank: int, mail: _Mail, whole: Sequence[Tensor], target: str | None) -> None:
        self.rank, self.size, self._mail, self._transfers = rank, _RANKS, mail, 0
        self.copying = Stopwatch()
        self._shards = [shard_of(x, rank, _RANKS, 1) for x in whole]
        _, length, heads, dim = whole[0].shape
        launches: Options = {"backend": None, "target": target}
        launches |= {"deterministic": False, "free_sms": 0}
        variant = KeywordVariant(
            (1, heads, length, length), None, launches, dim**-0.5, True, None, None
        )
        variant.compose({}, None, None, whole[0].device)
        self._ring = Ring(self, variant)

    def shift(self, distance: int, sent: Sequence[Tensor], received: Sequence[Tensor]) -> Transfer:
        self._transfers += 1
        self._mail[self.rank, self._transfers] = sent
        coming = self._mail.get((self.neighbour(-distance), self._transfers), ())
        with self.copying.running():
            for target, source in zip(received, coming, strict=False):
                target.copy_(source)
        return Transfer([])

    def run(self, copying: Stopwatch) -> list[Tensor]:
        self._transfers, self.copying = 0, copying
        q, k, v, d_out = self._shards
        out, lse, kept = self._ring.forward(q, k, v, {}, q.dtype)
        gradients = self._ring.backward(kept, (d_out, torch.zeros_like(lse)), {}, "qkv")
        return [out, *(gradients[name] for name in "qkv")]


def _kernel_times(parts: Sequence[Callable[[Stopwatch], Any]]) -> list[float]:
    """The median of each part over the rounds, without the time on the watch that it is given."""
    watches = [[(Stopwatch(), Stopwatch()) for _ in parts] for _ in range(1 + _ROUNDS)]
    for of_round in watches:
        for part, (whole, left_out) in zip(parts, of_round, strict=True):
            with whole.running():
                part(left_out)
    times = [[whole.microseconds() - out.microseconds() for whole, out in row] for row in watches]
    return [statistics.median(of_part) for of_part in zip(*times[1:], strict=True)]


def _workload(setup: Setup) -> Workload:
    lengths = [131072 if setup.on_gpu else 64]
    problem = Problem.random(setup, lengths, lengths, CAUSAL)
    whole = [x[None] for x in (problem.q, problem.k, problem.v, setup.random(*problem.q.shape))]

    def unsharded() -> list[Tensor]:
        q, k, v = (x.detach().requires_grad_() for x in whole[:3])
        out = treadle.attention(q, k, v, causal=True)
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), whole[3])]

    expected = cache(unsharded)

    def error(results: Sequence[Tensor]) -> float:
        """The output is compared with f64, and the gradients with the unsharded call's."""
        pairs = zip(results[1:], expected()[1:], strict=True)
        errors = [(x.float() - y).norm() / y.float().norm() for x, y in pairs]
        return max(problem.error(results[0]), torch.stack(errors).nan_to_num(1).max().item())

    @cache
    def ring(target: str | None) -> list[_Rank]:
        mail: _Mail = {}
        ranks = [_Rank(rank, mail, whole, target) for rank in range(_RANKS)]
        # One round posts the keys, and the next the gradients that depend on them.
        for rank in 2 * ranks:
            rank.run(Stopwatch())
        return ranks

    @cache
    def times(target: str | None) -> list[float]:
        """Of each rank, then of the unsharded call. One timing serves all three contenders, since
        the GPU's clock drifts by more than they differ."""
        return _kernel_times([*[rank.run for rank in ring(target)], lambda _: unsharded()])

    def in_turn(total: Callable[[list[float]], float], options: Options) -> Run:
        target = options.get("target")

        def call() -> list[Tensor]:
            results = [rank.run(Stopwatch()) for rank in ring(target)]
            return [joined(x, 1) for x in zip(*results, strict=True)]

        return Run(call, error, lambda _: total(times(target)[:_RANKS]))

    contenders: dict[str, Contender] = {
        "treadle": partial(in_turn, sum),
        "unsharded": lambda options: Run(
            unsharded, error, lambda _: times(options.get("target"))[-1]
        ),
        "all-as-the-slowest": partial(in_turn, lambda each: _RANKS * max(each)),
    }
    return Workload(contenders, flops=3.5 * problem.flops, precompile=False)


def cases() -> Cases:
    return {"causal-131072": _workload}
