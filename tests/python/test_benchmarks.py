import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.case import Setup
from benchmarks.journal import Record
from benchmarks.problem import Problem
from benchmarks.report import SetResults
from benchmarks.variants import CAUSAL, FULL


def test_a_dry_run_checks_every_set(tmp_path):
    # Starting processes, and importing FlexAttention's compiler, would double the time.
    choice = ["--cases", "^(?!startup)", "--peers", "cudnn,fa2,read,copy"]
    command = [sys.executable, "-m", "benchmarks", "--dry-run", "--out", tmp_path, *choice]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    records = json.loads((tmp_path / "results.json").read_text())["records"]
    assert sum(r["set"] == "prefill" and r["contender"] == "treadle" for r in records) == 19
    assert "geometric mean" in (tmp_path / "results.md").read_text()
    assert "<svg" in (tmp_path / "results.svg").read_text()


def test_the_oracle_notices_a_wrong_mask_and_an_unwritten_row():
    problem = Problem.random(Setup(torch.device("cpu")), [40] * 2, [40] * 2, CAUSAL, (4, 2), 64)
    out = problem.treadle({}).call()
    assert problem.error(out) < 5e-3
    assert replace(problem, variant=FULL).error(out) > 0.5
    out[1, 7] = torch.nan
    assert problem.error(out) == torch.inf


def test_means_leave_out_failures():
    times = {"a": (1, 2), "b": (1, 8), "c": (None, 5)}
    records = [
        Record("set", case, contender, microseconds=time)
        for case, pair in times.items()
        for contender, time in zip(("treadle", "peer"), pair, strict=True)
    ]
    results = SetResults("set", records)
    assert results.speedups("peer") == pytest.approx({"a": 2, "b": 8})
    assert results.summary("peer") == "4.000x (least 2.00x, of 2)"
