"""Common variants of causal attention on the Llama 3 shape, against FlexAttention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks import peers
from benchmarks.case import Cases, Contender, Setup, Workload
from benchmarks.problem import Problem
from benchmarks.variants import CAUSAL, STANDARD, Variant


def workload(make: Callable[[Setup], Variant], setup: Setup) -> Workload:
    problem = Problem.llama3(setup, make(setup))
    contenders: dict[str, Contender] = {
        "treadle": problem.treadle,
        "flex": partial(peers.flex, problem),
    }
    if "alibi_slopes" in problem.variant.arguments:
        contenders["plain"] = replace(problem, variant=CAUSAL).treadle
    return Workload(contenders, flops=problem.flops)


def cases() -> Cases:
    return {name: partial(workload, make) for name, make in STANDARD.items()}
