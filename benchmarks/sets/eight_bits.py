"""Prefill on the 8-bit tensor cores, beside the same shape in bf16."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import Cases, Contender, Options, Run, Setup, Workload
from benchmarks.problem import Problem
from benchmarks.sets.prefill import MASKS, square
from benchmarks.variants import CAUSAL, Variant

#: In a random row, as the worst of some hundreds.
_TOLERANCES = {"e4m3": 0.05, "bf16": 0.07, "bf16-on-e4m3": 0.08, "i8": 0.02}
_STEP = 1 / 32


def _eight_bit(problem: Problem, options: Options, keys: str = "dense") -> Run:
    return problem.treadle({**options, "precision": "8bit"}, keys=keys)


def _integers(problem: Problem, options: Options) -> Run:
    """With the default precision. Each integer times the step is exact in bf16."""

    def rounded(x: Tensor) -> Tensor:
        return (x / _STEP).round().clamp(-127, 127)

    q, k, v = (rounded(x) for x in (problem.q, problem.k, problem.v))
    stored = replace(problem, q=q.to(torch.int8), k=k.to(torch.int8), v=v.to(torch.int8))
    run = stored.treadle({**options, **{f"{name}_scale": _STEP for name in "qkv"}})
    return replace(run, error=replace(problem, q=q * _STEP, k=k * _STEP, v=v * _STEP).error)


def _workload(kind: str, make: Callable[[Setup], Problem], setup: Setup) -> Workload:
    problem = make(setup)
    narrow = problem.with_cache_dtype(torch.float8_e4m3fn)
    subjects: dict[str, Contender] = {
        "e4m3": partial(_eight_bit, replace(narrow, q=problem.q.to(torch.float8_e4m3fn))),
        "bf16": partial(_eight_bit, problem),
        "bf16-on-e4m3": partial(_eight_bit, narrow, keys="paged"),
        "i8": partial(_integers, problem),
    }
    contenders: dict[str, Contender] = {
        "treadle": subjects[kind],
        "bf16": lambda options: problem.treadle({}),
    }
    return Workload(contenders, flops=problem.flops, tolerance=_TOLERANCES[kind])


def _window(setup: Setup) -> Problem:
    width = setup.size(1024)
    arguments = {"causal": True, "window": width}
    variant = Variant(arguments, lambda b, h, i, j: (j <= i) & (i - j < width))
    return replace(square(128, "causal", 16384, setup), variant=variant)


def cases() -> Cases:
    dims = {"e4m3": (64, 128, 256), "bf16": (128, 256), "i8": (128,)}
    found: Cases = {
        f"{kind}-d{dim}-{mask}-{length}": partial(
            _workload, kind, partial(square, dim, mask, length)
        )
        for kind in dims
        for dim in dims[kind]
        for mask in MASKS
        for length in (4096, 16384)
    }
    for kind in _TOLERANCES:
        found[f"{kind}-llama3"] = partial(_workload, kind, partial(Problem.llama3, variant=CAUSAL))
    found["bf16-window"] = partial(_workload, "bf16", _window)
    return found
