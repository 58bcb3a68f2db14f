"""The backward pass alone, on the cases of `prefill`."""

from collections.abc import Callable
from functools import partial

from benchmarks import peers
from benchmarks.case import Cases, Contender, Setup, Workload
from benchmarks.gradients import Gradients
from benchmarks.problem import Problem
from benchmarks.sets.prefill import problems


def _peer(name: str, problem: Problem) -> Contender:
    return peers.fixed_kernels(problem)[name]


def _workload(make: Callable[[Setup], Problem], setup: Setup) -> Workload:
    gradients = Gradients(make(setup))
    contenders: dict[str, Contender] = {
        "treadle": gradients.treadle,
        "deterministic": partial(gradients.treadle, deterministic=True),
    }
    for name in "cudnn", "fa2":
        contenders[name] = partial(gradients.through_autograd, partial(_peer, name))
    return Workload(contenders, flops=gradients.flops)


def cases() -> Cases:
    return {name: partial(_workload, make) for name, make in problems().items()}
