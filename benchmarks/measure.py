"""The measuring process. It leaves after a GPU fault, which poisons CUDA, and is started again."""

import argparse
import contextlib
import faulthandler
import importlib
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

import treadle
from benchmarks import peers
from benchmarks.case import Run, Setup, Workload
from benchmarks.journal import Journal, Record
from benchmarks.report import progress_line
from benchmarks.timing import synchronize


@dataclass(eq=False)
class _Job:
    record: Record
    workload: Workload
    make: Callable[[], Run]


def _jobs(settings: argparse.Namespace, setup: Setup) -> Iterator[_Job]:
    for group in settings.sets:
        for case, build in importlib.import_module(f"benchmarks.sets.{group}").cases().items():
            if not re.search(settings.cases, f"{group}/{case}"):
                continue
            workload = build(setup)
            for name, contender in workload.contenders.items():
                if name in peers.NAMES and settings.peers and name not in settings.peers:
                    continue
                for schedule in ["", *settings.schedule] if name == "treadle" else [""]:
                    given = {"target": settings.target, "schedule": schedule}
                    options = {key: value for key, value in given.items() if value}
                    record = Record(group, case, name, schedule)
                    yield _Job(record, workload, partial(contender, options))


def _precompile(job: _Job) -> None:
    # An error is reported when the job is measured.
    with contextlib.suppress(Exception):
        treadle.prepare(job.make().call)


def _time(run: Run, pause: float) -> float:
    time.sleep(pause)  # Lets power throttling clear, though not every time.
    return run.timer(run.call)


def _measure(job: _Job, pause: float, rounds: int) -> None:
    record, workload = job.record, job.workload
    run = job.make()
    record.error = run.error(run.call())
    if record.error <= workload.tolerance:
        microseconds = min(_time(run, pause) for _ in range(rounds))
        # Again, because state left behind by one call shows only in the next.
        record.error = run.error(run.call())
    if not record.error <= workload.tolerance:
        record.failure, record.error = f"wrong output: relative error {record.error:.3g}", None
        return
    record.failure, record.microseconds = "", microseconds
    if not run.does_the_work:
        return
    record.tflops = workload.flops / microseconds / 1e6 or None
    record.gb_per_second = workload.bytes / microseconds / 1e3 or None


def _machine(setup: Setup) -> dict[str, str]:
    machine = {"device": "CPU (dry run)", "PyTorch": str(torch.__version__)}
    if setup.on_gpu:
        machine["device"] = torch.cuda.get_device_name()
        machine["cuDNN"] = str(torch.backends.cudnn.version())
    return machine | {"Treadle": treadle.__version__}


def measure(settings: argparse.Namespace, journal: Journal) -> None:
    """Measures what the journal does not have yet."""
    setup = Setup(torch.device("cpu" if settings.dry_run else "cuda"))
    journal.set_machine(_machine(setup))
    torch.manual_seed(0)
    done = {record.key for record in journal.records()}
    jobs = [job for job in _jobs(settings, setup) if job.record.key not in done]

    start = time.perf_counter()
    ours = [j for j in jobs if j.workload.precompile and j.record.contender not in peers.NAMES]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(_precompile, ours))
    print(f"{treadle.stats().compiles} kernels compiled in {time.perf_counter() - start:.1f} s")

    for job in jobs:
        journal.add(job.record)
        # Peers and cold starts compile inside their first call.
        faulthandler.dump_traceback_later(settings.timeout if job in ours else 120, exit=True)
        try:
            _measure(job, *((settings.pause, settings.rounds) if setup.on_gpu else (0, 1)))
        except Exception as error:
            job.record.failure = f"{type(error).__name__}: {error}"
        journal.add(job.record)
        print(progress_line(job.record), flush=True)
        synchronize()  # Raises if the job poisoned CUDA.
        faulthandler.cancel_dump_traceback_later()
