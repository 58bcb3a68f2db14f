"""Kernels that are described, asked about and prepared with no tensors."""

import dataclasses

import pytest
import torch

import treadle
from oracle import ints, randn, starts

LLAMA = treadle.AttentionSpec(
    heads=8, kv_heads=2, dim=64, q_layout="ragged", kv_layout="paged", causal=True
)
DOCUMENTS = """
attention documents(q: bf16[2, 64], k: bf16[2, 64], v: bf16[2, 64], ids: i32[_, _]) -> bf16 {
  keep ids[request, q.row] == ids[request, k.pos]
}
"""


def paged_call(lengths, **options):
    pages = randn(8, 32, 2, 64)
    arguments = {
        "q_starts": starts(lengths),
        "kv_lens": ints([200] * len(lengths)),
        "page_table": torch.arange(8).expand(len(lengths), 8),
        "max_q_len": max(lengths),
    }
    return (randn(sum(lengths), 8, 64), pages, pages), arguments | options | {"causal": True}


@pytest.fixture(params=["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    yield request.param
    treadle.allow_compiling(True)


def test_after_preparing_no_call_compiles_or_outgrows_the_bound(place):
    kernel = LLAMA.compile(backend=place)
    kernel.prepare_all(page_size=32)
    treadle.allow_compiling(False)
    bound, needs = kernel.workspace_bound(page_size=32), []
    for lengths in [1], [1] * 9, [9, 2], [100, 1]:
        tensors, options = paged_call(lengths, backend=place)
        needs.append(treadle.workspace_bytes(treadle.attention, *tensors, **options))
        workspace = torch.empty(bound, dtype=torch.uint8)
        assert treadle.attention(*tensors, **options, workspace=workspace).isfinite().all()
    assert 0 < max(needs) < bound
    # The bound is for a decode, and beside it long requests that are split at fixed points.
    options |= {"page_table": torch.zeros(2, 4096, dtype=torch.int32), "batch_invariant": True}
    assert needs[0] + treadle.workspace_bytes(treadle.attention, *tensors, **options) == bound


def test_every_field_describes_the_kernel_of_that_call():
    k = randn(2, 9, 1, 96).to(torch.float8_e4m3fn)
    spec = treadle.AttentionSpec(
        heads=4,
        kv_heads=1,
        dim=96,
        v_dim=64,
        values_in_keys=True,
        dtype=torch.float16,
        kv_dtype=k.dtype,
        out_dtype="f32",
        sinks="bf16",
        window=True,
        softcap=True,
        alibi_slopes="requests",
        q_scale="number",
        k_scale="tensor",
        v_scale="number",
        out_scale="heads",
    )
    assert spec.compile()._recipe.text == treadle.spec_of(
        *(treadle.attention, randn(2, 3, 4, 96).half(), k, k[..., :64]),
        window=3,
        softcap=2.0,
        alibi_slopes=torch.ones(2, 4),
        sinks=randn(4),
        q_scale=1.0,
        k_scale=torch.ones(1),
        v_scale=2,
        out_scale=torch.ones(4),
        out_dtype=torch.float32,
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dim": 1024}, "576"),
        ({"dtype": torch.float32}, "attention takes f16, bf16"),
        ({"kv_heads": 3}, "heads"),
        ({"heads": -1}, "'heads' must be from 0"),
        ({"kv_layout": "blocks"}, "one of dense, ragged, paged"),
        ({"k_scale": 0.5}, "'k_scale' must be a str"),
    ],
)
def test_the_reason_why_there_is_no_kernel(changes, reason):
    assert reason in dataclasses.replace(LLAMA, **changes).why_unsupported(device=None)


def test_asking_compiles_nothing():
    before = treadle.stats().compiles
    for target in "sm_80", "sm_90a":
        assert LLAMA.why_unsupported(device=None, target=target, page_size=[1, 64]) is None
    assert treadle.stats().compiles == before


def test_a_bound_that_grows_with_a_table(place):
    kernel = treadle.compile(DOCUMENTS, backend=place)
    with pytest.raises(treadle.ArgumentError, match="grows with 'ids': give the largest shape"):
        kernel.workspace_bound()
    bound = kernel.workspace_bound({"ids": (64, 100_000)})
    for batch, length in (1, 1), (3, 700), (64, 100_000):
        x = randn(1, 1, 2, 64).expand(batch, length, -1, -1)
        ids = ints([0]).expand(batch, length)
        assert 0 < treadle.workspace_bytes(kernel, x, x, x, ids) <= bound
    assert bound <= 64 * 100_000 // 4 + kernel.workspace_bound({"ids": (1, 1)})


def test_bad_questions_are_errors():
    kernel = LLAMA.compile()
    cases = [
        ({"pagesize": 16}, "no trait 'pagesize'; its traits are shape_class, aligned, page_size"),
        ({"page_size": 0}, "'page_size' must be from 1"),
        ({"page_size": []}, "at least one value"),
        ({"page_size": "16"}, "'page_size' must be an integer"),
        ({"shape_class": 3}, "'shape_class' must be from 0 to 2"),
        ({"target": "sm_7"}, "sm_7"),
        ({}, "needs 'sms'"),
        ({"sms": 132, "largest_shapes": {"q": (1,)}}, "'q' must be 3 sizes"),
        ({"sms": 132, "largest_shapes": {"scale": ()}}, "has no tensor 'scale'"),
    ]
    for keywords, message in cases:
        with pytest.raises(treadle.Error, match=message):
            kernel.workspace_bound(device=None, **keywords)


WARM = """
    import treadle
    treadle.AttentionSpec(heads=2, dim=64, causal=True).compile().prepare_all(device=None)
    print(treadle.stats().compiles)
"""


def test_warming_with_no_gpu_fills_the_disk_cache(python, tmp_path):
    assert [python(WARM, CUDA_VISIBLE_DEVICES="") for _ in range(2)] == ["3", "0"]
    assert len(list((tmp_path / "cache").glob("*.treadle"))) == 3


@pytest.mark.gpu
def test_a_gpu_uses_what_was_warmed_without_one(python):
    target = "sm_{}{}".format(*torch.cuda.get_device_capability()).replace("sm_90", "sm_90a")
    python(WARM, CUDA_VISIBLE_DEVICES="", TREADLE_TARGET=target)
    program = """
        import torch, treadle
        for queries in 1, 300:
            x = torch.randn(1, 300, 2, 64, dtype=torch.bfloat16, device="cuda")
            out = treadle.attention(x[:, -queries:], x, x, causal=True)
            expected = treadle.attention(x[:, -queries:].cpu(), x.cpu(), x.cpu(), causal=True)
            assert (out.cpu() - expected).abs().max() < 0.05
        print(treadle.stats().disk_hits)
    """
    assert python(program, TREADLE_FORBID_COMPILING="1") == "2"
