"""Treadle as PyTorch's flash attention. Without a GPU, the ops are overridden for the CPU."""

import pytest
import torch
from torch.nn import attention
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention as pytorchs

import oracle
import treadle
from oracle import assert_close, assert_within, ints, randn, starts
from treadle._flash_override import Activation

aten = torch.ops.aten


@pytest.fixture
def active(device):
    if device == "cuda":
        attention.activate_flash_attention_impl("treadle")
        yield
        attention.restore_flash_attention_impl()
    else:
        activation = Activation("CPU")
        yield
        activation.remove()


def runs_treadle(function, *args, **kwargs):
    try:
        return bool(treadle.spec_of(function, *args, **kwargs))
    except treadle.ArgumentError as error:
        assert "launches no kernel" in str(error)
        return False


def settings():
    flags = "flash", "cudnn", "mem_efficient", "math"
    return (
        [getattr(torch.backends.cuda, f"{flag}_sdp_enabled")() for flag in flags],
        torch._C._get_overrideable_sdp_enabled(),
        torch._C._get_sdp_priority_order()[:4],
        torch.compiler.config.cache_key_tag,
        "python_dispatch" in torch._C._dispatch_dump("aten::_flash_attention_forward"),
    )


def test_the_name_is_registered_whichever_is_imported_first(python):
    assert "treadle" in attention.list_flash_attention_impls()
    program = """
        import sys, treadle
        assert "torch" not in sys.modules
        from torch.nn import attention
        attention.activate_flash_attention_impl("treadle")
        print(attention.current_flash_attention_impl(), type(attention.__loader__).__name__)
    """
    assert python(program, CUDA_VISIBLE_DEVICES="") == "treadle SourceFileLoader"


def test_restoring_undoes_everything(device):
    if torch.cuda.is_available():  # The first call on a GPU settles PyTorch's order.
        pytorchs(*torch.zeros(3, 1, 1, 4, 8, device="cuda"))
    before = settings()
    for _ in range(2):
        attention.activate_flash_attention_impl("treadle")
        assert settings()[0] == before[0]
        assert settings()[2][0] == int(attention.SDPBackend.FLASH_ATTENTION)
    attention.restore_flash_attention_impl()
    assert settings() == before


def test_the_results_are_as_pytorch_describes_them(active):
    q, k = randn(2, 5, 4, 64), randn(2, 9, 2, 64)
    calls = [
        (aten._scaled_dot_product_flash_attention, [x.transpose(1, 2) for x in (q, k, k)]),
        (aten._scaled_dot_product_flash_attention, [randn(2, 4, 5, 64)] * 3),
        (aten._flash_attention_forward, [q, k, k, None, None, 5, 9, 0.0, True, False]),
        (
            aten._flash_attention_forward,
            [q[0], k[0], k[0], starts([2, 3]), starts([4, 5]), 3, 5, 0.0, True, False],
        ),
    ]

    def described(results):
        return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in results]

    for op, arguments in calls:
        shapes = [x.to("meta") if torch.is_tensor(x) else x for x in arguments]
        assert described(op(*arguments)) == described(op(*shapes))


@pytest.mark.parametrize("causal", [False, True])
def test_heads_first_with_inputs_that_need_gradients(active, causal):
    q, k, v = randn(2, 5, 4, 64).requires_grad_(), *randn(2, 2, 9, 2, 64)
    for scale in None, 0.3, 0.2:
        tensors = (x.transpose(1, 2) for x in (q, k, v))
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*tensors, 0.0, causal, scale=scale)
        expected = oracle.dense(q, k, v, keep=oracle.causal if causal else None, scale=scale)
        assert out.requires_grad
        assert_close(out.transpose(1, 2), expected[0])
        assert_within(lse.transpose(1, 2), expected[1], 1e-3)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 4), (2, -1), (-1, 1), (99, 99)])
def test_packed_requests(active, window):
    lengths, (left, right) = ([3, 11, 1], [8, 11, 6]), (x if x >= 0 else 99 for x in window)
    qs, ks, vs = (oracle.requests(lengths[n > 0], 2, 64) for n in range(3))
    arguments = *map(torch.cat, (qs, ks, vs)), *map(starts, lengths), 11, 11
    out, lse = varlen_attn(*arguments, window_size=window, return_aux=AuxRequest(lse=True))
    expected = oracle.packed(qs, ks, vs, keep=lambda b, h, i, j: (i - j <= left) & (j - i <= right))
    assert_close(out, expected[0])
    assert_within(lse.T, expected[1], 1e-3)


def test_keys_in_use_and_a_causal_window(active):
    q, k = randn(4, 2, 64), randn(20, 2, 64)
    arguments = q, k, k, starts([2, 2]), starts([10, 10]), 2, 10, 0.0, True, False
    out, *_ = aten._flash_attention_forward(*arguments, window_size_left=4, seqused_k=ints([3, 9]))
    ks = k[:3], k[10:19]
    expected = oracle.packed(q.split(2), ks, ks, keep=lambda b, h, i, j: (j <= i) & (i - j <= 4))
    assert_close(out, expected[0])


def assert_near(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual.double() - wanted).norm() < 1e-2 * wanted.norm()


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_both_passes_heads_first(active, dropout):
    def attend(q, k, v):
        torch.manual_seed(3)
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, True, scale=0.2)[0]

    tensors = [randn(2, 32, heads, 32).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    seed, identity = randn(2, 4, 32, 32), torch.eye(32).bfloat16().expand(2, 2, -1, -1)
    is_kept = attend(tensors[0].detach() * 0, identity, identity) != 0
    assert is_kept.sum().item() == pytest.approx((1 - dropout) * 8 * 528, rel=0.05)

    q, k, v = wide = [x.detach().double().requires_grad_() for x in tensors]
    scores = 0.2 * q @ k.repeat_interleave(2, 1).mT + torch.full((32, 32), -torch.inf).triu(1)
    expected = (scores.softmax(-1) * is_kept / (1 - dropout)) @ v.repeat_interleave(2, 1)
    for _ in range(2):  # The second call is a warm one.
        found = torch.autograd.grad(attend(*tensors), tensors, seed)
        assert_near(found, torch.autograd.grad(expected, wide, seed.double(), retain_graph=True))


def test_both_passes_of_packed_requests(active):
    lengths = [3, 11, 1], [8, 11, 6]
    tensors = [randn(sum(lengths[n > 0]), 2, 64).requires_grad_() for n in range(3)]
    wide, seed = [x.detach().double().requires_grad_() for x in tensors], randn(15, 2, 64)
    out = varlen_attn(*tensors, *map(starts, lengths), 11, 11, window_size=(2, 4))
    parts = [x.split(lengths[n > 0]) for n, x in enumerate(wide)]
    expected, _ = oracle.packed(*parts, keep=lambda b, h, i, j: (i - j <= 2) & (j - i <= 4))
    assert_near(
        torch.autograd.grad(out, tensors, seed), torch.autograd.grad(expected, wide, seed.double())
    )


def test_what_cannot_be_honoured_is_named(active):
    x = randn(1, 2, 4, 64)
    with pytest.raises(treadle.UnsupportedError, match=r"return_debug_mask=True.*restore_flash"):
        aten._scaled_dot_product_flash_attention(x, x, x, 0.5, False, True)
    with pytest.raises(treadle.UnsupportedError, match="alibi_slopes"):
        aten._flash_attention_forward(
            x, x, x, None, None, 2, 2, 0.0, False, False, alibi_slopes=torch.ones(4)
        )


@pytest.mark.gpu
def test_one_line_switches_a_model():
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, dtype=torch.bfloat16)
    x, heads, mask = randn(2, 200, 128), randn(2, 2, 200, 64), torch.rand(200, 200) < 0.9

    def model():
        return layer(x, x, x, need_weights=False)[0]

    attention.activate_flash_attention_impl("treadle")
    try:
        assert runs_treadle(model)
        assert runs_treadle(pytorchs, heads[:, :, :9], heads, heads, causal_lower_right(9, 200))
        assert not runs_treadle(pytorchs, heads, heads, heads, mask)
        out = model()
    finally:
        attention.restore_flash_attention_impl()
    assert not runs_treadle(model)
    assert_within(out, model(), 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_through_pytorchs_function(compiled):
    def loss(q, k, v):
        return (pytorchs(q, k, v, is_causal=True, enable_gqa=True) * weights).sum()

    tensors = [randn(2, 200, heads, 64).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    weights = randn(2, 4, 200, 64)
    wide = [x.detach().double().requires_grad_() for x in tensors]
    expected = torch.autograd.grad(loss(*wide), wide)
    torch.compiler.reset()
    call = torch.compile(loss, fullgraph=True) if compiled else loss
    attention.activate_flash_attention_impl("treadle")
    try:
        gradients = torch.autograd.grad(call(*tensors), tensors)
        assert runs_treadle(call, *tensors)
    finally:
        attention.restore_flash_attention_impl()
    assert_near(gradients, expected)


@pytest.mark.gpu
def test_gradients_of_packed_requests_are_pytorchs_own():
    """The first rows of the first request see no key."""
    tensors = [randn(tokens, 2, 64).requires_grad_() for tokens in (190, 170, 170)]
    arguments, weights = (starts([40, 150]), starts([20, 150]), 150, 150), randn(190, 2, 64)

    def gradients():
        out = varlen_attn(*tensors, *arguments, window_size=(30, 0))
        return torch.autograd.grad(out, tensors, weights)

    expected = gradients()
    attention.activate_flash_attention_impl("treadle")
    try:
        actual = gradients()
    finally:
        attention.restore_flash_attention_impl()
    for x, wanted in zip(actual, expected, strict=True):
        assert (x.float() - wanted).norm() < 1e-2 * wanted.float().norm()
