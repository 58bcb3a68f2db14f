"""vLLM's own attention layer on Treadle, for what no small model on the CPU reaches."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm import envs
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

import oracle
import treadle
from models import SIZES, as_cached, saved
from treadle.vllm._caches import STEPPED
from treadle.vllm._shards import Shard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, KV_HEADS, DIM, PAGE = 4, 2, 64, 16


class Bench:
    """A layer, its cache, and requests whose Q, K and V are all drawn at the start."""

    names = (f"extra.layers.{n}.attn" for n in itertools.count())

    def __init__(self, config, lengths, prepare=lambda layer: None, **options):
        name = next(self.names)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.float16):
            self.layer = Attention(
                HEADS, DIM, 0.2, KV_HEADS, cache_config=config.cache_config, prefix=name, **options
            ).to(DEVICE)
        prepare(self.layer)
        treadle.allow_compiling(True)
        self.builder = self.layer.attn_backend.get_builder_cls()(
            SimpleNamespace(block_size=PAGE), [name], config, torch.device(DEVICE)
        )
        treadle.allow_compiling(False)
        del config.compilation_config.static_forward_context[name]

        with torch.device(DEVICE):
            self.q, self.k, self.v = (
                [torch.randn(n, heads, DIM, dtype=torch.float16) for n in lengths]
                for heads in (HEADS, KV_HEADS, KV_HEADS)
            )
            width = -(-max(lengths) // PAGE)
            self.pages = torch.randperm(len(lengths) * width).int().view(-1, width)
            self.cache = torch.full((self.pages.numel(), KV_HEADS, PAGE, 2 * DIM), torch.nan)
        if stepped := STEPPED.get(self.layer.kv_cache_dtype):  # Each step starts as NaN.
            shape = self.pages.numel(), PAGE, KV_HEADS, stepped.bytes(DIM)
            self.cache = torch.full(shape, 255, dtype=torch.uint8, device=DEVICE).transpose(1, 2)
            return
        is_fp8 = self.layer.kv_cache_dtype == "fp8"
        self.cache = (
            self.cache.to(torch.float8_e4m3fn).view(torch.uint8) if is_fp8 else self.cache.half()
        )

    def slots(self, request, positions):
        rank, ranks, run = self.layer.impl._shard or (0, 1, 1)
        x = positions // (ranks * run) * run + positions % run
        slots = self.pages[request, x // PAGE] * PAGE + x % PAGE
        return slots.where(positions // run % ranks == rank, -1)

    def step(self, chunks, captured=False, **fields):
        """`chunks` has the first and end token of some requests. Gives their outputs."""
        counts = [end - first for first, end in chunks.values()]
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        ends = torch.tensor([end for _, end in chunks.values()], dtype=torch.int32)
        positions = {n: torch.arange(*chunk, device=DEVICE) for n, chunk in chunks.items()}
        slots = torch.cat([self.slots(n, x) for n, x in positions.items()])
        common = CommonAttentionMetadata(
            *(starts.to(DEVICE), starts, ends.to(DEVICE), len(chunks), sum(counts)),
            *(max(counts), int(ends.max()), self.pages[[*chunks]], slots),
            seq_lens_cpu_upper_bound=ends,
            **fields,
        )
        builder = self.builder
        step = builder.build_for_cudagraph_capture(common) if captured else builder.build(0, common)
        padding = [torch.full_like(x[0][:1], torch.nan) for x in (self.q, self.k, self.v)]
        q, k, v = (
            torch.cat([*[rows[n][x] for n, x in positions.items()], pad])
            for rows, pad in zip((self.q, self.k, self.v), padding, strict=True)
        )
        self.layer.impl.do_kv_cache_update(self.layer, k, v, self.cache, slots)
        self.run = lambda: self.layer.impl.forward(
            self.layer, q, k, v, self.cache, step, torch.empty_like(q)
        )[:-1]
        self.common = common
        return self.run().split(counts)

    def expected(self, **variant):
        with torch.device(DEVICE):
            return oracle.packed(self.q, self.k, self.v, scale=0.2, **variant)[0]

    def whole(self, **fields):
        return torch.cat(self.step({n: (0, len(q)) for n, q in enumerate(self.q)}, **fields))


@pytest.fixture
def config(serve, tmp_path):
    """That of a running engine, which has set up what a layer needs."""
    saved(tmp_path, transformers.MistralConfig(**SIZES, sliding_window=None))
    return serve(tmp_path, max_num_batched_tokens=256).llm_engine.vllm_config


def test_sinks_windows_and_slopes_with_speculative_tokens(config):
    sinks, slopes = torch.randn(HEADS, device=DEVICE), torch.rand(HEADS, device=DEVICE)
    options = {"alibi_slopes": slopes.tolist(), "use_alibi_sqrt": True, "sinks": sinks}
    bench = Bench(config, [50, 35], per_layer_sliding_window=20, **options)
    prompts = bench.step({0: (0, 44), 1: (0, 29)})
    drafts = bench.step({0: (44, 47), 1: (29, 32)}), bench.step({0: (47, 50), 1: (32, 35)})
    expected = bench.expected(
        keep=lambda b, h, i, j: (j <= i) & (i - j < 20),
        score=lambda s, b, h, i, j: s - slopes[h] * (i - j).clamp(min=0).sqrt(),
        sinks=sinks,
    )
    found = [chunk for request in zip(prompts, *drafts, strict=True) for chunk in request]
    oracle.assert_close(torch.cat(found), expected)


def test_a_drafter_that_looks_ahead(config):
    config.attention_config.use_non_causal = True
    bench = Bench(config, [30, 9], per_layer_sliding_window=7)
    expected = bench.expected(keep=lambda b, h, i, j: (i - j).abs() < 7)
    oracle.assert_close(bench.whole(causal=False), expected)


def test_an_fp8_cache_with_a_scale_for_each_head(config):
    def set_scales(layer):
        layer._k_scale, layer._v_scale = torch.tensor([[0.5, 0.02], [0.01, 2.0]], device=DEVICE)

    config.cache_config.cache_dtype = "fp8"
    bench = Bench(config, [30, 9], set_scales)
    found = bench.whole()
    for rows, scale in (bench.k, bench.layer._k_scale), (bench.v, bench.layer._v_scale):
        stored = [(x / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn) for x in rows]
        rows[:] = [x.float() * scale[:, None] for x in stored]
    oracle.assert_close(found, bench.expected(keep=oracle.causal))


def test_caches_with_steps_in_pages_of_either_order(config):
    for name, by_heads in ("int8", True), ("fp8", False), ("int4", False):
        config.cache_config.cache_dtype = f"{name}_per_token_head"
        bench = Bench(config, [30, 9])
        bench.cache = bench.cache.contiguous() if by_heads else bench.cache
        prompts, decodes = bench.step({0: (0, 29), 1: (0, 8)}), bench.step({0: (29, 30), 1: (8, 9)})
        for n, rows in enumerate(zip(bench.q, bench.k, bench.v, strict=True)):
            bench.q[n], bench.k[n], bench.v[n] = as_cached(name, *rows)
        found = torch.cat([prompts[0], decodes[0], prompts[1], decodes[1]])
        # Weights are rounded to bf16 beside V's steps, in any model.
        oracle.assert_close(found.bfloat16(), bench.expected(keep=oracle.causal))


@pytest.mark.parametrize("clamped", [False, True])
def test_the_tokens_of_an_image_see_each_other(config, monkeypatch, clamped):
    monkeypatch.setattr(type(config.model_config), "is_mm_prefix_lm", property(lambda _: True))
    images = {0: [(3, 20), (30, 44), (40, 47)], 1: [], 2: [(0, 0), (5, 8)]}

    def keep(b, h, i, j):
        near = i - j < 10
        seen = (j <= i) & near
        for first, last in images[int(b)]:
            seen = seen | (
                (first <= i) & (i <= last) & (first <= j) & (j <= last) & (near | (not clamped))
            )
        return seen

    options = {"per_layer_sliding_window": 10, "mm_prefix_clamp_sliding_window": clamped}
    bench = Bench(config, [50, 9, 12], **options)
    expected = bench.expected(keep=keep)
    oracle.assert_close(bench.whole(mm_req_doc_ranges=images), expected)
    later = bench.step({2: (2, 12), 0: (25, 50)}, mm_req_doc_ranges={0: images[2], 1: images[0]})
    oracle.assert_close(torch.cat(later), torch.cat([expected[61:], expected[25:50]]))

    # A graph is captured with no images, and then sees the tables that later steps fill.
    text_alone = bench.expected(keep=lambda b, h, i, j: (j <= i) & (i - j < 10))
    oracle.assert_close(bench.whole(captured=True), text_alone)
    bench.common.mm_req_doc_ranges = images
    bench.builder.build(0, bench.common)
    oracle.assert_close(bench.run(), expected)

    # vLLM may capture a graph for mixed batches on decodes alone.
    bench.step({0: (49, 50), 1: (8, 9)})
    monkeypatch.setattr(config.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL)
    captured = bench.builder.build_for_cudagraph_capture(bench.common)
    assert (captured.mask.name, captured.max_query_len) == ("SPANS", 2)


@pytest.mark.skipif(DEVICE != "cpu", reason="its ranks are threads, on gloo")
def test_decode_context_parallelism(config, monkeypatch):
    assert_shards_agree(config, monkeypatch, ranks=2, run=4, causal=True)
    assert_shards_agree(config, monkeypatch, ranks=3, run=1, causal=False)
    assert_shards_agree(config, monkeypatch, ranks=2, run=4, causal=False)


def assert_shards_agree(config, monkeypatch, ranks, run, causal):
    heads, lengths = ranks * HEADS, [45, 2]
    sinks, slopes = torch.randn(heads), torch.rand(heads)
    q = [torch.randn(n, heads, DIM, dtype=torch.float16) for n in lengths]
    config.attention_config.use_non_causal = not causal
    monkeypatch.setattr(f"{__name__}.KV_HEADS", 1)
    local, store, benches = threading.local(), torch.distributed.HashStore(), []
    monkeypatch.setattr("treadle.vllm._shards.get_dcp_group", lambda: local.group)
    local.group = SimpleNamespace(all_gather=lambda *_: slopes)  # The layers are made in turn.
    for rank in range(ranks):
        own, shard = slice(rank * HEADS, (rank + 1) * HEADS), Shard(rank, ranks, run)
        options = {"alibi_slopes": slopes[own].tolist(), "sinks": sinks[own]}
        options["prepare"] = lambda layer, shard=shard: setattr(layer.impl, "_shard", shard)
        bench = Bench(config, lengths, per_layer_sliding_window=11, **options)
        benches.append(bench)
        bench.q, bench.k, bench.v = [x[:, own] for x in q], benches[0].k, benches[0].v

    def serve_as(rank):
        local.group = group = object.__new__(DeviceCommunicatorBase)
        group.world_size, patience = ranks, timedelta(seconds=60)
        group.device_group = torch.distributed.ProcessGroupGloo(store, rank, ranks, patience)
        if not causal:
            return benches[rank].whole(causal=False)
        first = benches[rank].step({0: (0, 44), 1: (0, 1)})
        last = benches[rank].step({0: (44, 45), 1: (1, 2)})
        return torch.cat([first[0], last[0], first[1], last[1]])

    with ThreadPoolExecutor(ranks) as pool:
        found = torch.cat(list(pool.map(serve_as, range(ranks))), 1)
    benches[0].q = q
    expected = benches[0].expected(
        keep=lambda b, h, i, j: ((j <= i) | (not causal)) & ((i - j).abs() < 11),
        score=lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
        sinks=sinks,
    )
    oracle.assert_close(found, expected)


def test_batch_invariance_gives_a_token_the_same_bits_in_any_step(config, monkeypatch):
    monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", True)
    if DEVICE == "cpu":  # The reference is invariant anyway.
        monkeypatch.setattr(treadle, "compile", partial(treadle.compile, backend="simulator"))
    bench = Bench(config, [150, 40])
    whole = bench.whole()
    oracle.assert_close(whole, bench.expected(keep=oracle.causal))
    assert torch.equal(bench.step({0: (149, 150)})[0], whole[149:150])
    short, chunk = bench.step({1: (30, 33), 0: (70, 140)})
    assert torch.equal(short, whole[180:183]) and torch.equal(chunk, whole[70:140])


def test_what_vllm_does_not_ask_about_is_declined_by_name(config, monkeypatch):
    with pytest.raises(treadle.UnsupportedError, match="a layer with the argument 'lookback'"):
        Bench(config, [1], lookback=2)
    monkeypatch.setattr(config.parallel_config, "prefill_context_parallel_size", 2)
    with pytest.raises((ValueError, treadle.UnsupportedError), match=r"context parallelism|PCP"):
        Bench(config, [1])
