"""Host time of a warm call on small PyTorch tensors, with `out` given."""

from dataclasses import replace
from functools import partial

from benchmarks import peers
from benchmarks.case import Cases, Contender, Options, Run, Setup, Workload
from benchmarks.problem import Problem
from benchmarks.timing import host_microseconds
from benchmarks.variants import CAUSAL, FULL


def _workload(q_len: int, keys: str, setup: Setup) -> Workload:
    variant = CAUSAL if q_len > 1 else FULL
    problem = Problem.random(setup, [setup.size(q_len)], [setup.size(128)], variant)

    def on_host(contender: Contender, options: Options) -> Run:
        return replace(contender(options), timer=host_microseconds)

    return Workload(
        {
            "treadle": partial(on_host, partial(problem.treadle, keys=keys)),
            "sdpa": partial(on_host, lambda options: peers.sdpa(problem)),
        }
    )


def cases() -> Cases:
    return {
        "dense-prefill": partial(_workload, 128, "dense"),
        "paged-decode": partial(_workload, 1, "paged"),
    }
