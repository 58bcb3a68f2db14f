"""Short prompts, encoders, a narrow window, and logits as peaked as real models have."""

from dataclasses import replace
from functools import partial

from benchmarks import peers
from benchmarks.case import Cases, Contender, Setup, Workload
from benchmarks.problem import Problem
from benchmarks.variants import CAUSAL, FULL, Variant


def _workload(
    batch: int,
    length: int,
    variant: Variant,
    heads: tuple[int, int],
    dim: int,
    setup: Setup,
    deviation: float = 1,
) -> Workload:
    lengths = [setup.size(length)] * setup.size(batch)
    problem = Problem.random(setup, lengths, lengths, variant, heads, dim)
    problem = replace(problem, q=problem.q * deviation)
    cudnn = peers.fixed_kernels(problem)["cudnn"]
    return Workload({"treadle": problem.treadle, "cudnn": cudnn}, flops=problem.flops)


def _narrow_window(setup: Setup) -> Workload:
    width, lengths = setup.size(100), [setup.size(256)] * setup.size(64)
    variant = Variant(
        {"causal": True, "window": width}, lambda b, h, i, j: (j <= i) & (i - j < width)
    )
    problem = Problem.random(setup, lengths, lengths, variant, (12, 12), 64)
    contenders: dict[str, Contender] = {
        "treadle": problem.treadle,
        "small tiles": lambda options: problem.treadle({**options, "schedule": "rows=128 keys=64"}),
    }
    return Workload(contenders, flops=problem.flops)


def cases() -> Cases:
    found: Cases = {
        f"prompt-{length}": partial(_workload, 1, length, CAUSAL, (32, 8), 128)
        for length in (128, 256, 512)
    }
    found["encoder-256x197-d64"] = partial(_workload, 256, 197, FULL, (12, 12), 64)
    found["encoder-16x1024-d72"] = partial(_workload, 16, 1024, FULL, (16, 16), 72)
    found["window-100-d64"] = _narrow_window
    for dim in 64, 128:
        heads = 2048 // dim, 2048 // dim
        found[f"peaked-d{dim}"] = partial(_workload, 4, 4096, CAUSAL, heads, dim, deviation=6)
    return found
