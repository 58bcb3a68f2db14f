"""Further masks on the Llama 3 shape, against FlexAttention."""

from collections.abc import Callable
from functools import partial

from benchmarks import peers
from benchmarks.case import Cases, Contender, Setup, Workload
from benchmarks.problem import Problem
from benchmarks.variants import FURTHER, Variant


def contenders(problem: Problem) -> dict[str, Contender]:
    """Repeated calls use the first one's survey of the mask, unless they are `afresh`."""
    return {
        "treadle": problem.treadle,
        "afresh": lambda options: problem.treadle({**options, "schedule": "survey_afresh=1"}),
        "flex": partial(peers.flex, problem),
        "block-mask": partial(peers.block_mask, problem, False),
        "compiled-block-mask": partial(peers.block_mask, problem, True),
    }


def _workload(make: Callable[[Setup], Variant], setup: Setup) -> Workload:
    problem = Problem.llama3(setup, make(setup))
    return Workload(contenders(problem), flops=problem.flops)


def cases() -> Cases:
    return {name: partial(_workload, make) for name, make in FURTHER.items()}
