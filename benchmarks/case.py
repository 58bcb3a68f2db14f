"""What a set of benchmarks is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.timing import device_microseconds


@dataclass(frozen=True)
class Setup:
    """Where cases run. On the CPU they shrink, to check the benchmark itself."""

    device: torch.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def size(self, full: int) -> int:
        """A length, batch size or window as it is on this device."""
        return full if self.on_gpu else max(min(full, 2), full // 256)

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def indices(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Run:
    """One way to compute a case."""

    call: Callable[[], Any]
    #: Takes what `call` returned, and gives its relative error against an independent oracle.
    error: Callable[[Any], float]
    timer: Callable[[Callable[[], Any]], float] = device_microseconds
    #: False for a step of preparation, which has a time and no rate.
    does_the_work: bool = True


#: Keywords for Treadle's calls: `target` and `schedule`. Peers ignore them.
Options = dict[str, Any]
Contender = Callable[[Options], Run]


@dataclass(frozen=True)
class Workload:
    """A case's data, and those who compute it.

    "treadle" is the subject. A name in `peers.NAMES` is another library. Any other name is Treadle
    on a related problem, such as the dense form of a paged call.
    """

    contenders: dict[str, Contender]
    flops: float = 0
    bytes: float = 0
    tolerance: float = 2e-2
    #: False if compiling is what the case measures.
    precompile: bool = True


#: A set is a module of `benchmarks.sets` whose `cases()` gives one of these.
Cases = dict[str, Callable[[Setup], Workload]]
