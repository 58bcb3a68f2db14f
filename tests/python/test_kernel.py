import math
import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import oracle
import treadle
from oracle import assert_close, assert_within, randn

SPEC = """
attention local<D = 64, T = bf16>(q: T[4, D], k: T[2, D], v: T[2, D], window: i32 = 8) -> T {
  keep 0 <= q.pos - k.pos < window
}
"""
#: Defines `call(length)` in a new process, with NumPy alone.
PRELUDE = """
import numpy, treadle
def call(length=20):
    x = numpy.ones((1, length, 1, 64), numpy.float16)
    assert (treadle.attention(x, x, x, backend="simulator") == 1).all()
"""


def inputs(dim=64, dtype=torch.bfloat16):
    return [randn(2, 30, heads, dim, dtype=dtype) for heads in (4, 2, 2)]


def expected(q, k, v, window):
    return oracle.dense(q, k, v, keep=lambda b, h, i, j: (j <= i) & (i - j < window))


def test_arguments_go_by_name_or_position_and_results_are_allocated(backend):
    kernel = treadle.compile(SPEC)
    q, k, v = inputs()
    assert_close(kernel(q, k, v), expected(q, k, v, 8)[0])
    given = torch.empty_like(q)
    out, lse = kernel(v=v, k=k, q=q, window=3, out=given, lse=True)
    assert out is given
    assert_close(out, expected(q, k, v, 3)[0])
    assert_within(lse, expected(q, k, v, 3)[1], 2e-3)


def test_constants_take_numbers_and_dtypes_and_pin_arguments():
    kernel = treadle.compile(SPEC, constants={"D": 32, "T": torch.float16, "window": 2})
    assert kernel.name == "local"
    assert kernel.parameters[:3] == ("q", "k", "v")
    assert "window" not in kernel.parameters
    q, k, v = inputs(32, torch.float16)
    assert_close(kernel(q, k, v), expected(q, k, v, 2)[0])


def test_a_transform_in_place_gives_nothing(backend):
    x = randn(5, 2, 16)
    doubled = 2 * x
    assert treadle.compile("transform f(x: ragged bf16[2, 16]) { x <- 2 * x }")(x=x) is None
    assert x.equal(doubled)


def test_an_error_in_a_file_has_its_place(tmp_path):
    path = tmp_path / "é spec.attn"
    path.write_text(SPEC.replace("k.pos", "k.position"), encoding="utf-16")
    for source in path, str(path):
        with pytest.raises(treadle.SpecError, match="position") as raised:
            treadle.compile(source)
        assert (raised.value.file, raised.value.line) == (str(path), 3)
    with pytest.raises(treadle.FileError, match=r"missing\.attn"):
        treadle.compile(tmp_path / "missing.attn")


def test_wrong_arguments_are_named():
    kernel = treadle.compile(SPEC)
    q, k, v = inputs()
    with pytest.raises(treadle.ArgumentError, match=r"windw.*window"):
        kernel(q, k, v, windw=3)
    with pytest.raises(treadle.ArgumentError, match="'q' was given both"):
        kernel(q, k, v, q=q)
    with pytest.raises(treadle.ArgumentError, match="'v'"):
        kernel(q, k)


def test_code_is_kept_in_the_folder_that_the_environment_names():
    folder = Path(os.environ["TREADLE_CACHE_DIR"])
    before = set(folder.glob("*.treadle"))
    treadle.prepare(treadle.compile(SPEC, constants={"window": 17}, backend="simulator"), *inputs())
    assert len(set(folder.glob("*.treadle")) - before) == 1


def test_prepare_compiles_and_launches_nothing():
    kernel = treadle.compile(SPEC, constants={"window": 11}, backend="simulator")
    q, k, v = inputs()
    out = torch.full_like(q, math.nan)
    before = treadle.stats().compiles
    treadle.prepare(kernel, q, k, v, out=out)
    assert treadle.stats().compiles == before + 1
    assert out.isnan().all()

    treadle.allow_compiling(False)
    try:
        assert_close(kernel(q, k, v), expected(q, k, v, 11)[0])
        with pytest.raises(treadle.UnsupportedError):
            treadle.compile(SPEC, constants={"window": 12}, backend="simulator")(q, k, v)
    finally:
        treadle.allow_compiling(True)


def test_the_spec_behind_a_call_gives_the_same_result():
    q, k, v = inputs()
    before = treadle.stats()
    spec = treadle.spec_of(treadle.attention, q, k, v, window=5, backend="simulator")
    assert treadle.stats().compiles == before.compiles
    assert treadle.compile(spec)(q, k, v, window=5).equal(treadle.attention(q, k, v, window=5))
    assert treadle.spec_of(treadle.compile(SPEC), q, k, v) == SPEC
    with pytest.raises(treadle.ArgumentError, match="no kernel"):
        treadle.spec_of(len, q)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_workspace_may_lack_the_room_for_split_keys(backend, batch_invariant):
    q, (k, v) = torch.randn(1, 130, 1, 64).half(), torch.randn(2, 66, 32, 1, 64).half()
    pages = {"page_table": torch.arange(66).int()[None], "kv_lens": torch.tensor([2100]).int()}
    call = partial(treadle.attention, q, k, v, **pages, batch_invariant=batch_invariant)
    assert torch.equal(call(workspace=torch.empty(0)), call())


@pytest.mark.parametrize(("dims", "trains"), [({"q": 64, "q_rest": 16}, False), ({"q": 80}, True)])
def test_autocast_casts_a_specs_heads(dims, trains):
    dims = {**dims, "k": 80, "v": 64}
    heads = ", ".join(f"{name}: dense bf16[1, {dim}]" for name, dim in dims.items())
    kernel = treadle.compile(f"attention plain({heads}) -> bf16 {{}}")
    given = {name: torch.randn(1, 9, 1, dim, requires_grad=trains) for name, dim in dims.items()}
    with torch.autocast("cpu", torch.bfloat16):
        out = kernel(**given)
    assert torch.equal(out, kernel(**{name: x.bfloat16() for name, x in given.items()}))
    assert out.requires_grad == trains


def test_the_callers_workspace(backend):
    q, k, v = randn(1, 1, 4, 64), randn(1, 2000, 1, 64), randn(1, 2000, 1, 64)
    size = treadle.workspace_bytes(treadle.attention, q, k, v)
    workspace = torch.full((size,), 255, dtype=torch.uint8)
    assert_close(treadle.attention(q, k, v, workspace=workspace), oracle.dense(q, k, v)[0])
    if backend != "reference":
        with pytest.raises(treadle.ArgumentError, match="workspace"):
            treadle.attention(q, k, v, workspace=workspace[:-1])


def test_other_threads_run_during_a_compile():
    kernel = treadle.compile(SPEC, constants={"window": 13}, backend="simulator")
    compiling = threading.Thread(target=treadle.prepare, args=(kernel, *inputs()))
    before = treadle.stats().compiles
    compiling.start()
    turns = 0
    while compiling.is_alive():
        turns += 1
        time.sleep(0.001)
    assert treadle.stats().compiles == before + 1
    assert turns > 10


def bundled(folder, options=""):
    (folder / "local.attn").write_text(SPEC)
    command = f"compile local.attn --emit bundle --target sm_80 {options} -o local.bundle"
    subprocess.run([sys.executable, "-m", "treadle", *command.split()], cwd=folder, check=True)
    return treadle.load_bundle(folder / "local.bundle", backend="simulator", target="sm_80")


def test_a_bundle_runs_with_no_compile(tmp_path):
    kernels = bundled(tmp_path)
    q, k, v = inputs()
    before = treadle.stats().compiles
    assert_close(kernels["local"](q, k, v), expected(q, k, v, 8)[0])
    assert treadle.stats().compiles == before
    with pytest.raises(treadle.FileError):
        treadle.load_bundle(tmp_path / "local.attn")


def test_a_bundle_for_decoding_alone_takes_batch_invariant(tmp_path):
    kernels = bundled(tmp_path, "--shape-class decode")
    q, k, v = inputs()
    out = kernels["local"](q[:, -1:], k, v, batch_invariant=True)
    assert_close(out, expected(q, k, v, 8)[0][:, -1:])


def test_importing_touches_no_driver_cache_or_framework(python, tmp_path):
    program = """
        import sys, treadle
        print("libcuda" in open("/proc/self/maps").read(), {"torch", "numpy"} & set(sys.modules))
    """
    assert python(program) == "False set()"
    assert os.listdir(tmp_path) == []


def test_a_second_process_loads_from_disk_and_lengths_compile_nothing(python):
    program = PRELUDE + "call(20); call(33); print(*treadle.stats())"
    assert python(program) == "1 1 0"
    assert python(program) == "0 1 1"


def test_a_forked_child_compiles(python):
    program = "call(20)\nimport os\nif os.fork() == 0:\n call(1); print(treadle.stats().compiles)"
    assert python(PRELUDE + program + "\nelse: os.wait()") == "2"


def test_memory_stays_flat_over_many_calls(python):
    program = """
        import numpy, treadle
        x = numpy.ones((0, 1, 1, 64), numpy.float16)
        def resident_kib_after(calls):
            for _ in range(calls):
                treadle.attention(x, x, x)
            return 4 * int(open("/proc/self/statm").read().split()[1])
        # Early on, Python moves its table of interned strings, and malloc keeps both places.
        before = resident_kib_after(60_000)
        print(resident_kib_after(100_000) - before)
    """
    assert int(python(program)) < 512
