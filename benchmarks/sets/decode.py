"""One query token, 32/8 heads. Treadle reads shuffled pages of 16, its peers a contiguous cache."""

from functools import partial

from benchmarks import peers
from benchmarks.case import Cases, Setup, Workload
from benchmarks.problem import Problem


def uniform(setup: Setup, batch: int, keys: int) -> Problem:
    batch = setup.size(batch)
    return Problem.random(setup, [1] * batch, [setup.size(keys)] * batch)


def _workload(batch: int, keys: int, setup: Setup) -> Workload:
    problem = uniform(setup, batch, keys)
    subject = partial(problem.treadle, keys="paged")
    return Workload({"treadle": subject, **peers.fixed_kernels(problem)}, bytes=problem.cache_bytes)


def cases() -> Cases:
    shapes = (1, 4096), (1, 131072), (16, 4096), (64, 4096), (256, 1024)
    return {f"{batch}x{keys}": partial(_workload, batch, keys) for batch, keys in shapes}
