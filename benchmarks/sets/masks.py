"""Further masks on the Llama 3 shape, against FlexAttention."""

from functools import partial

from benchmarks.case import Cases
from benchmarks.sets.variants import workload
from benchmarks.variants import FURTHER


def cases() -> Cases:
    return {name: partial(workload, make) for name, make in FURTHER.items()}
