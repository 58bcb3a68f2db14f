"""From a spec's text to its launched kernel: with every cache cold, then in a second process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cache, partial

import torch

from benchmarks.case import Cases, Options, Run, Setup, Workload
from benchmarks.gradients import Gradients
from benchmarks.problem import Problem
from benchmarks.timing import synchronize
from benchmarks.variants import STANDARD

_BOTH = "-both-passes"
Measured = dict[str, dict[str, float]]


def _first_calls(setup: Setup, options: Options) -> Measured:
    measured = {}
    for name, make in STANDARD.items():
        problem = Problem.llama3(setup, make(setup))
        torch.full((1,), 0.0, dtype=problem.q.dtype, device=setup.device)  # Loads PyTorch's fill.
        synchronize()
        start = time.perf_counter()
        out = problem.treadle(options).call()
        microseconds = 1e6 * (time.perf_counter() - start)
        measured[name] = {"microseconds": microseconds, "error": problem.error(out)}
        gradients = Gradients(problem)
        gradients.d_out.isfinite()  # Made before the clock starts.
        start = time.perf_counter()
        found = gradients.treadle(options).call()
        microseconds += 1e6 * (time.perf_counter() - start)
        measured[name + _BOTH] = {"microseconds": microseconds, "error": gradients.error(found)}
    return measured


@cache
def _two_processes(device: str, options: str) -> dict[str, Measured]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TREADLE_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-m", __name__, device, options]
        return {
            state: json.loads(subprocess.check_output(command, env=environment, timeout=50))
            for state in ("cold", "disk")
        }


def _workload(state: str, name: str, setup: Setup) -> Workload:
    def subject(options: Options) -> Run:
        return Run(
            lambda: _two_processes(str(setup.device), json.dumps(options))[state][name],
            lambda measured: measured["error"],
            lambda call: call()["microseconds"],
        )

    return Workload({"treadle": subject}, precompile=False)


def cases() -> Cases:
    return {
        f"{state}-{name}{passes}": partial(_workload, state, name + passes)
        for state in ("cold", "disk")
        for passes in ("", _BOTH)
        for name in STANDARD
    }


if __name__ == "__main__":
    print(json.dumps(_first_calls(Setup(torch.device(sys.argv[1])), json.loads(sys.argv[2]))))
