"""Clocks. Each takes a warm call and gives a median in microseconds."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def device_microseconds(call: Callable[[], Any]) -> float:
    """Time on the GPU, with L2 flushed before each call."""
    if not torch.cuda.is_initialized():
        return host_microseconds(call, rounds=1, calls=1)
    from triton.testing import do_bench

    return 1e3 * float(do_bench(call, warmup=10, rep=40, return_mode="median"))


def wall_microseconds(call: Callable[[], Any], calls: int = 1) -> float:
    """Time until the GPU has finished, for calls of many milliseconds."""
    times = []
    for _ in range(calls):
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


class Stopwatch:
    """Adds up stretches of the GPU's time, and lets it work on without a pause."""

    def __init__(self) -> None:
        self._stretches: list[Callable[[], float]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        if not torch.cuda.is_initialized():
            began = time.perf_counter()
            yield
            seconds = time.perf_counter() - began
            self._stretches.append(lambda: 1e6 * seconds)
            return
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        self._stretches.append(lambda: 1e3 * start.elapsed_time(end))

    def microseconds(self) -> float:
        synchronize()
        return sum(stretch() for stretch in self._stretches)


def host_microseconds(call: Callable[[], Any], rounds: int = 25, calls: int = 100) -> float:
    """Time until the call returns. Rounds are short, so that the launch queue never fills."""
    times = []
    for _ in range(rounds):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return 1e6 * statistics.median(times)
