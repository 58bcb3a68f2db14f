"""What a server does to a kernel: graphs, streams, threads, and batches of every size."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oracle
import treadle
from oracle import assert_close, causal, ints, randn, starts

pytestmark = pytest.mark.gpu


class Batch:
    """Ragged queries over a paged cache."""

    def __init__(self, q_lens, kv_lens, heads=(8, 2), dim=128):
        self.qs = oracle.requests(q_lens, heads[0], dim)
        self.ks, self.vs = (oracle.requests(kv_lens, heads[1], dim) for _ in "kv")
        k, v, table = oracle.paginate(self.ks, self.vs, 16)
        self.arguments = {
            "q": torch.cat(self.qs),
            "k": k,
            "v": v,
            "page_table": table,
            "causal": True,
            "q_starts": starts(q_lens),
            "kv_lens": ints(kv_lens),
            "max_q_len": max(q_lens),
        }

    def call(self, **changes):
        return treadle.attention(**self.arguments | changes)

    def check(self, out):
        assert_close(out, oracle.packed(self.qs, self.ks, self.vs, keep=causal)[0])


@pytest.mark.parametrize("q_lens", [[1, 1], [1, 200]], ids=["decode", "mixed"])
@pytest.mark.parametrize("warm", [True, False], ids=["warm", "first call"])
def test_a_graph_replays_with_new_lengths(q_lens, warm):
    batch = Batch(q_lens, [8192, 3000], heads=(8, 2) if warm else (6, 3))
    lengths = ints([1, 1])
    if warm:
        batch.call(kv_lens=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = batch.call(kv_lens=lengths)
    graph.replay()
    Batch([1] * 64, [2000] * 64).call()  # A larger call must not take the graph's workspace away.
    lengths.copy_(batch.arguments["kv_lens"])
    for _ in range(2):
        out.fill_(math.nan)
        graph.replay()
        batch.check(out)


@pytest.mark.parametrize("named", [False, True], ids=["current", "named"])
def test_every_launch_is_on_the_callers_stream(named):
    batch, stream = Batch([1, 300], [8192, 300]), torch.cuda.Stream()
    batch.call()
    late_q = torch.zeros_like(batch.arguments["q"])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        late_q.copy_(batch.arguments["q"])
        out = None if named else batch.call(q=late_q)
    out = batch.call(q=late_q, stream=stream) if named else out
    stream.synchronize()
    batch.check(out)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_compile_once_and_share_nothing(own_streams):
    batches = [
        Batch([1, 1], [4000 + n, 17], heads=(10, 2), dim=64 + 64 * own_streams) for n in range(8)
    ]
    outs = [batch.arguments["q"].new_empty(50, *batch.arguments["q"].shape) for batch in batches]
    streams = [torch.cuda.Stream() if own_streams else None for _ in batches]
    torch.cuda.synchronize()
    before = treadle.stats().compiles

    def work(batch, results, stream):
        """It never calls into CUDA itself, so its thread has no context."""
        for out in results:
            batch.call(out=out, stream=stream)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, batches, [out.unbind() for out in outs], streams))
    torch.cuda.synchronize()
    assert treadle.stats().compiles == before + 1
    for batch, results in zip(batches, outs, strict=True):
        batch.check(results[0])
        assert (results == results[0]).all()


@pytest.mark.parametrize("q_len", [1, 20])
def test_70000_requests(q_len):
    q, k, v = randn(70000, q_len, 2, 64), randn(70000, 3, 1, 64), randn(70000, 3, 1, 64)
    weights = (torch.einsum("bihd,bjd->bihj", q.float(), k[:, :, 0].float()) / 8).softmax(-1)
    expected = torch.einsum("bihj,bjd->bihd", weights, v[:, :, 0].float())
    assert_close(treadle.attention(q, k, v), expected)
    ragged = treadle.attention(
        *(x.flatten(0, 1) for x in (q, k, v)),
        q_starts=starts([q_len] * 70000),
        kv_starts=starts([3] * 70000),
        max_q_len=q_len,
    )
    assert_close(ragged, expected.flatten(0, 1))


def test_500_shapes_compile_three_kernels_at_most():
    draw, cache = random.Random(0), randn(64, 16, 1, 64)
    before = treadle.stats().compiles
    for _ in range(500):
        batch, width, longest = draw.randint(1, 40), draw.randint(1, 30), draw.choice([1, 9, 200])
        q_lens = [draw.randint(1, longest) for _ in range(batch)]
        index = draw.choice([torch.int32, torch.int64])
        out = treadle.attention(
            *(randn(sum(q_lens), 7, 64), cache, cache),
            q_starts=starts(q_lens, index),
            max_q_len=max(q_lens),
            page_table=torch.randint(64, (batch, width), dtype=index),
            kv_lens=torch.randint(16 * width + 1, (batch,), dtype=index),
            window=draw.randint(1, 99),
            scale=draw.random(),
        )
        assert out.isfinite().all()
    assert treadle.stats().compiles <= before + 3


@pytest.mark.parametrize("q_len", [1, 40])
def test_a_request_gets_the_same_bits_alone_and_among_others(q_len):
    draw = random.Random(0)
    q_lens = [q_len] + [draw.choice([1, 1, 5, 130]) for _ in range(63)]
    batch = Batch(q_lens, [5000] + [draw.randint(130, 3000) for _ in range(63)])
    together, given = batch.call(batch_invariant=True), batch.arguments
    alone = batch.call(
        q=given["q"][:q_len],
        q_starts=given["q_starts"][:2],
        max_q_len=q_len,
        page_table=given["page_table"][:1],
        kv_lens=given["kv_lens"][:1],
        batch_invariant=True,
    )
    batch.check(together)
    assert alone.equal(together[:q_len])


def test_a_cache_beyond_2_to_the_32_elements_is_written_and_read():
    pages = 2**32 // (16 * 2 * 128) + 64
    cache = torch.empty(pages, 16, 2, 128, dtype=torch.bfloat16)
    table = pages - 1 - torch.randperm(64, dtype=torch.int32)[None, :8]
    rows, slots = randn(128, 2, 128), (table.T * 16 + torch.arange(16)).flatten()
    append = treadle.compile("""
        transform append(x: ragged bf16[2, 128], slot: ragged index[], cache: paged bf16[2, 128]) {
          cache[slot] <- x
        }
    """)
    append(rows, slots, cache)
    assert cache[table[0]].flatten(0, 1).equal(rows)
    for q in randn(1, 1, 8, 128), randn(1, 100, 8, 128):
        out = treadle.attention(q, cache, cache, page_table=table, kv_lens=ints([128]))
        assert_close(out[0], oracle.attention(q[0], rows, rows)[0])
    del cache
    torch.cuda.empty_cache()


def test_workspace_does_not_grow_with_the_square_of_the_length():
    def bytes_for(length):
        x = torch.empty(1, length, 8, 128, dtype=torch.bfloat16)
        return treadle.workspace_bytes(treadle.attention, x, x, x, causal=True)

    assert bytes_for(131072) <= 32 * bytes_for(4096)


@pytest.mark.memcheck
@pytest.mark.parametrize("q_len", [1, 150])
def test_wild_lengths_and_pages_are_clamped_as_in_the_reference(q_len):
    q, cache = randn(4, q_len, 4, 64), randn(6, 16, 2, 64)
    table = torch.randint(-(2**31), 2**31, (4, 3), dtype=torch.int32)
    lengths = ints([2**31 - 1, -5, 49, 20])
    out = treadle.attention(q, cache, cache, page_table=table, kv_lens=lengths)
    rows = cache[table.clamp(0, 5)].flatten(1, 2)
    rows = [x[:n] for x, n in zip(rows, [48, 0, 48, 20], strict=True)]
    assert_close(out, oracle.dense(q, rows, rows)[0])


def test_gpu_tensors_never_go_to_the_cpu():
    x = randn(1, 4, 2, 64)
    with pytest.raises(treadle.ArgumentError, match="'k'"):
        treadle.attention(x, x.cpu(), x)
    with pytest.raises(treadle.Error, match="reference"):
        treadle.attention(x, x, x, backend="reference")


def test_tuning_stores_a_schedule_that_later_kernels_use(python):
    program = """
        import os, torch, treadle
        spec = "attention a(q: bf16[8, 128], k: bf16[8, 128], v: bf16[8, 128]) -> bf16 {}"
        tuning = treadle.tune(spec, batch=1, q_len=1024, kv_len=1024)
        assert not tuning.candidates[0].failure and os.path.exists(tuning.record)
        assert tuning.best.microseconds <= tuning.candidates[0].microseconds
        x = torch.ones(1, 1024, 8, 128, dtype=torch.bfloat16, device="cuda")
        before = treadle.stats().compiles
        assert treadle.compile(spec)(x, x, x).equal(x)
        print(treadle.stats().compiles - before)
    """
    assert python(program) == "0"
